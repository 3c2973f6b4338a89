import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.ensemble import AdaBoostClassifier

from fewdistill_core.bags import draw_bag, samme
from fewdistill_core.scores import left_out


def out_of_bag(bag, groups):
    return np.flatnonzero(left_out([torch.tensor(bag)], torch.tensor(groups))[0])


@given(st.lists(st.integers(1, 40), min_size=2, max_size=6), st.integers(0, 2**32 - 1), st.integers(0, 99))
def test_a_bag_keeps_each_class_its_size_and_repeats_from_its_seed(sizes, seed, bag):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    drawn = draw_bag(labels, seed, bag)
    assert np.bincount(labels[drawn]).tolist() == sizes
    assert np.array_equal(drawn, draw_bag(labels, seed, bag))
    assert sorted([*set(drawn), *out_of_bag(drawn, np.arange(len(labels)))]) == list(range(len(labels)))


def test_bags_differ_and_leave_out_about_one_in_e():
    labels = np.repeat(np.arange(10), 100)
    bags = [draw_bag(labels, seed, bag) for seed in range(2) for bag in range(10)]
    assert len({bag.tobytes() for bag in bags}) == 20
    assert np.mean([len(out_of_bag(bag, np.arange(1000))) for bag in bags]) == pytest.approx(366, abs=10)


def test_samme_gives_the_says_that_scikit_learn_does():
    random = np.random.default_rng(0)
    features = random.normal(size=(200, 3))
    labels = (features + random.normal(size=(200, 3))).argmax(1)
    boosted = AdaBoostClassifier(n_estimators=5, random_state=0).fit(features, labels)
    _, says = samme(labels, [stump.predict(features) for stump in boosted.estimators_], 3)
    assert says == pytest.approx(boosted.estimator_weights_)


def test_a_boosted_bag_favours_earlier_mistakes():
    labels = np.repeat([0, 1], 200)
    wrong = np.arange(400) % 10 == 0
    weights, _ = samme(labels, [np.where(wrong, 1 - labels, labels)], 2)
    assert wrong[draw_bag(labels, 0, 1, weights=weights)].mean() == pytest.approx(0.5, abs=0.08)
