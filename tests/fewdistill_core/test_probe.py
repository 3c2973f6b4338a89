import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import balanced_accuracy_score, f1_score

from fewdistill_core.features.extraction import Features
from fewdistill_core.fitting import ridge
from fewdistill_core.fitting.binary import binary_probe
from fewdistill_core.fitting.ensemble import fit_ensemble
from fewdistill_core.fitting.examples import Examples
from fewdistill_core.fitting.folds import folds_of
from fewdistill_core.fitting.probe import fit_probe
from fewdistill_core.tasks import ONE_LABEL


def clusters(per_class, spread, seed=0, width=20):
    labels = torch.arange(3).repeat(per_class)
    noise = torch.randn(len(labels), width, generator=torch.Generator().manual_seed(seed))
    return spread * F.one_hot(labels, width) + noise, labels


@pytest.mark.parametrize("width", [3, 20])  # fewer directions than a fold has rows, and more
@pytest.mark.parametrize("groups", [range(24), [0, 0, 1, 2, 2, 2, 3, 4, 4, 5, 0, 6] * 2])
def test_ridge_and_its_held_out_predictions_match_refitting_with_scikit_learn(groups, width):
    features, labels = clusters(8, 3, width=width)
    x, y = features.double().numpy() + 5, F.one_hot(labels).double().numpy()
    weights, folds = np.linspace(0.2, 3, len(x)), folds_of(labels, torch.tensor(groups), 3)
    level = np.average(y, 0, weights)

    def refitted(penalty):
        predictions = np.empty_like(y)
        for answered, kept in ((fold.answered.numpy(), ~fold.withheld.numpy()) for fold in folds):
            fit = Ridge(penalty).fit(x[kept], y[kept], weights[kept])
            predictions[answered] = fit.predict(x[answered]) - np.average(y[kept], 0, weights[kept]) + level
        return predictions

    def correlation(penalty):
        deviations = refitted(penalty) - np.average(refitted(penalty), 0, weights)
        return (weights @ (deviations * (y - level))).sum() / (weights @ deviations**2).sum() ** 0.5

    penalties, ours = [0.01, 5.0, 1e4], ridge.Ridge(*map(torch.tensor, (x, y, weights)))
    best = ours.best_penalty(penalties, folds)
    assert best == max(penalties, key=correlation)
    (slopes, intercept), whole = ours.fitted(best), Ridge(best).fit(x, y, weights)
    np.testing.assert_allclose(slopes.T, whole.coef_, atol=1e-9)
    np.testing.assert_allclose(intercept, whole.intercept_, atol=1e-9)
    np.testing.assert_allclose(ours.held_out(best, folds), refitted(best), atol=1e-8)


@pytest.mark.parametrize("width", [20, 300])
@pytest.mark.parametrize("sizes", [[25, 4, 4, 4, 4, 4], [40, 10], [10, 10]])
def test_no_signal_scores_as_chance_and_a_weak_one_as_a_balanced_logistic_regression(sizes, width):
    classes = len(sizes)
    labels, truth = torch.arange(classes).repeat_interleave(torch.tensor(sizes)), torch.arange(600) % classes

    def scores(signal, seed):
        torch.manual_seed(seed)
        centres = signal * F.normalize(torch.randn(classes, width))
        known, new = (torch.randn(len(own), width) + centres[own] for own in (labels, truth))
        probe, held_out = fit_probe(known, labels, classes)
        rival = LogisticRegression(class_weight="balanced").fit(known, labels)
        answers = (labels, held_out.argmax(1)), (truth, probe(new).argmax(1)), (truth, rival.predict(new))
        return [balanced_accuracy_score(*pair) for pair in answers]

    assert np.mean([scores(0, seed)[0] for seed in range(16)]) == pytest.approx(1 / classes, abs=0.1)
    held_out, ours, theirs = np.mean([scores(2, seed) for seed in range(8)], 0)
    assert ours > theirs - 0.015 and held_out == pytest.approx(ours, abs=0.1)


@pytest.mark.parametrize("width", [20, 700])
def test_at_thirty_to_one_both_classes_are_recognised(width):
    def drawn(sizes, seed):
        labels = torch.arange(2).repeat_interleave(torch.tensor(sizes))
        noise = torch.randn(len(labels), width, generator=torch.Generator().manual_seed(seed))
        return noise + labels[:, None] * (4.5 if width == 20 else 7) / width**0.5, labels

    (embeddings, labels), (new, truth) = drawn([240, 8], 0), drawn([500, 500], 1)
    probe, held_out = fit_probe(embeddings, labels, 2)
    assert min((probe(new).argmax(1) == truth).float().view(2, -1).mean(1)) > 0.9
    assert (held_out.argmax(1) == labels).float().mean() > 0.95


def test_copies_do_not_vouch_for_each_other():
    random = torch.Generator().manual_seed(0)
    groups = torch.arange(100).repeat_interleave(3)
    embeddings = torch.randn(100, 200, generator=random)[groups] + 0.05 * torch.randn(
        300, 200, generator=random
    )
    labels = groups % 2
    flattered, honest = (
        fit_probe(embeddings, labels, 2, groups=own)[1].argmax(1) == labels for own in (None, groups)
    )
    assert flattered.all() and honest.float().mean() < 0.65


def test_the_probes_confidence_matches_its_accuracy_on_new_images():
    probe, _ = fit_probe(*clusters(100, 1.5), 3)
    embeddings, labels = clusters(1000, 1.5, seed=1)
    confidence, predicted = probe(embeddings).softmax(1).max(1)
    accuracy = (predicted == labels).float().mean()
    assert 0.65 < accuracy < 0.85 and abs(confidence.mean() - accuracy) < 0.07


def test_one_image_per_class_and_constant_embeddings_give_finite_logits():
    for embeddings in (clusters(1, 3)[0], torch.ones(3, 20)):
        probe, left_out = fit_probe(embeddings, torch.arange(3), 3)
        assert probe(embeddings).isfinite().all() and left_out.isfinite().all()


@pytest.mark.parametrize("telling, depths", [(2, 1), (1, 2), (0, 0)])
def test_the_probe_reads_back_to_the_depth_that_tells_the_classes_apart_however_faint(telling, depths):
    def embedded(seed):
        blocks = [clusters(20, 4 * (depth == telling), 3 * seed + depth)[0] for depth in range(3)]
        return torch.cat([1e-3 * blocks[0], blocks[1], 100 * blocks[2]], 1)

    labels = clusters(20, 0)[1]
    probe, _ = fit_probe(embedded(0), labels, 3, [20, 20, 20])
    assert probe.depths == depths
    assert (probe(embedded(1)).argmax(1) == labels).float().mean() > 0.85


@pytest.mark.parametrize("sizes", [[1] * 6, [1, 1], [12, 1], [12, 1, 1, 1], [12, 12, 1, 1, 1]])
def test_classes_of_one_image_are_recognised_though_none_can_be_held_out(sizes):
    classes = len(sizes)
    labels, truth = torch.arange(classes).repeat_interleave(torch.tensor(sizes)), torch.arange(300) % classes
    examples = Examples.labelled(classes, labels, labels, torch.arange(len(labels)))

    def scores(seed):
        torch.manual_seed(seed)
        centres = F.pad(0.55 * torch.randn(classes, 200), (20, 0))  # the first depth is noise
        known, new = (torch.randn(len(own), 220) + centres[own] for own in (labels, truth))
        ensemble = fit_ensemble(ONE_LABEL, [Features(known, [20, 200])], examples)
        confidence, ours = ensemble.logits([Features(new, [20, 200])]).softmax(1).max(1)
        return [balanced_accuracy_score(truth, ours), confidence.mean()]

    accuracy, confidence = np.mean([scores(seed) for seed in range(8)], 0)
    assert accuracy > 0.9 and confidence > 1 / classes + 0.1


def test_two_images_of_each_class_show_that_the_first_depth_tells_them_apart():
    labels, truth = torch.arange(6) % 3, torch.arange(300) % 3

    def accuracy(seed):
        torch.manual_seed(seed)
        centres = F.pad(2 * torch.randn(3, 20), (0, 200))
        known, new = (torch.randn(len(own), 220) + centres[own] for own in (labels, truth))
        return balanced_accuracy_score(truth, fit_probe(known, labels, 3, [20, 200]).probe(new).argmax(1))

    assert np.mean([accuracy(seed) for seed in range(8)]) > 0.9


@pytest.mark.parametrize("sizes", [[1, 1, 1, 1], [8, 1, 1]])
def test_labels_with_one_example_each_are_still_given(sizes):
    torch.manual_seed(0)
    count = len(sizes)
    labels, truth = torch.arange(count).repeat_interleave(torch.tensor(sizes)), torch.arange(200) % count
    centres = 1.5 * torch.randn(count, 200)
    known, new = (torch.randn(len(own), 200) + centres[own] for own in (labels, truth))
    examples = Examples.labelled(count, F.one_hot(labels), labels, torch.arange(len(labels)))
    given = binary_probe(Features(known, [200]), examples, None).probe(new) > 0
    assert f1_score(F.one_hot(truth), given, average=None).min() > 0.9
