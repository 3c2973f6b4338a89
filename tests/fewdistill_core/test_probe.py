import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge

from fewdistill_core.probe import fit_probe, ridge


def clusters(per_class, spread, seed=0, width=20):
    labels = torch.arange(3).repeat(per_class)
    noise = torch.randn(len(labels), width, generator=torch.Generator().manual_seed(seed))
    return spread * F.one_hot(labels, width) + noise, labels


def test_ridge_and_its_left_out_predictions_match_refitting_with_scikit_learn():
    features, labels = clusters(4, 3)
    features, targets = features.double() - features.double().mean(0), F.one_hot(labels).double()
    x, y, rows = features.numpy(), targets.numpy(), np.arange(len(labels))

    def refitted(penalty):
        return np.concatenate([Ridge(penalty).fit(x[rows != r], y[rows != r]).predict(x[[r]]) for r in rows])

    penalties = [0.01, 5.0, 1e4]
    best = min(penalties, key=lambda penalty: ((refitted(penalty) - y) ** 2).sum())
    weight, left_out = ridge(features, targets, penalties)
    np.testing.assert_allclose(weight.T, Ridge(best).fit(x, y).coef_, atol=1e-9)
    np.testing.assert_allclose(left_out + targets.mean(0), refitted(best), atol=1e-9)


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


@pytest.mark.parametrize("telling, depths", [(2, 1), (1, 2), (0, 3)])
def test_the_probe_reads_back_to_the_depth_that_tells_the_classes_apart_however_faint(telling, depths):
    def embedded(seed):
        blocks = [clusters(20, 4 * (depth == telling), 3 * seed + depth)[0] for depth in range(3)]
        return torch.cat([1e-3 * blocks[0], blocks[1], 100 * blocks[2]], 1)

    labels = clusters(20, 0)[1]
    probe, _ = fit_probe(embedded(0), labels, 3, [20, 20, 20])
    assert probe.depths == depths
    assert (probe(embedded(1)).argmax(1) == labels).float().mean() > 0.85
