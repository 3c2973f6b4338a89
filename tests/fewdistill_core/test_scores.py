import pytest
import torch
from scipy.stats import binomtest
from sklearn.metrics import accuracy_score, balanced_accuracy_score

from fewdistill_core.answers import Answers
from fewdistill_core.scores import (
    fit_temperature,
    out_of_bag_vote,
    paired_gain,
    vote,
    wilson_interval,
)


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_accuracies_match_scikit_learn_on_a_lopsided_split_that_lacks_a_class():
    torch.manual_seed(0)
    logits, labels = torch.randn(93, 3), torch.tensor([0] * 90 + [2] * 3)
    assert Answers.of(logits, labels).metrics("test") == pytest.approx(
        {
            "test_accuracy": accuracy_score(labels, logits.argmax(1)),
            "test_balanced_accuracy": balanced_accuracy_score(labels, logits.argmax(1)),
        }
    )


@pytest.mark.parametrize("correct", [0, 7, 40])
def test_the_interval_matches_scipy(correct):
    expected = binomtest(correct, 40).proportion_ci(method="wilson")
    assert wilson_interval(correct / 40, 40) == pytest.approx(tuple(expected), abs=1e-6)


def test_the_temperature_undoes_overconfidence():
    torch.manual_seed(0)
    logits = torch.randn(3000, 4) * 2
    assert fit_temperature(logits * 3, logits.softmax(1).multinomial(1)[:, 0]) == pytest.approx(3, rel=0.07)


def test_a_vote_weighs_probabilities_by_their_says():
    voters = [torch.tensor([[0.9, 0.1]]).log(), torch.tensor([[0.1, 0.9]]).log()]
    torch.testing.assert_close(vote(voters, [1.0, 3.0]).exp(), torch.tensor([[0.3, 0.7]]))


def test_an_image_is_voted_on_only_by_teachers_that_never_saw_it():
    first, second = torch.tensor([0.9, 0.1]), torch.tensor([0.3, 0.7])
    logits, bags = (
        [p.log().expand(4, 2) for p in (first, second)],
        [torch.tensor([0, 1, 1]), torch.tensor([0, 2])],
    )
    found = out_of_bag_vote(logits, bags, torch.arange(len(logits[0]))).exp()
    assert found[0].isnan().all()
    torch.testing.assert_close(found[1:], torch.stack([second, first, (first + second) / 2]))


def test_the_interval_of_a_gain_covers_the_true_one_19_times_in_20():
    draws = torch.rand(2000, 100, generator=torch.Generator().manual_seed(0))
    intervals = [paired_gain(draw < 0.8, (draw > 0.15) & (draw < 0.85))[1:] for draw in draws]
    assert 0.93 < sum(low <= 0.1 <= high for low, high in intervals) / len(intervals) < 0.97
