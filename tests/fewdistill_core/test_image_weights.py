import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge

from fewdistill_core.batches import NO_LABEL
from fewdistill_core.losses import Lesson
from fewdistill_core.losses.cross_validation import Folds
from fewdistill_core.losses.image_weights import ImageWeigher, Trial, learn_image_weights
from fewdistill_core.networks import Outputs
from fewdistill_core.networks.head import DepthHead
from fewdistill_core.sources import TrainingSet
from fewdistill_core.sources.source import StoredVectors
from fewdistill_core.sources.weighing import Weighing

WIDTH, LABELLED, OWN = 24, 45, 150


@pytest.fixture(scope="module")
def folds():
    """Labelled images, a pile like them, and one whose classes the source and the student see differently."""
    torch.manual_seed(0)
    truth = torch.arange(LABELLED + 2 * OWN) % 3
    is_foreign = (torch.arange(len(truth)) >= LABELLED + OWN)[:, None]
    source = (
        torch.randn(len(truth), WIDTH)
        + 4 * F.one_hot(truth, WIDTH)
        + 3 * is_foreign * (torch.arange(WIDTH) > 11)
    )
    student = torch.randn(len(truth), WIDTH) + 2 * F.one_hot((truth + is_foreign[:, 0]) % 3, WIDTH)
    rows = torch.arange(len(truth))
    labels = truth.where(rows < LABELLED, NO_LABEL)
    lesson = Lesson(labels, Outputs(student, [], student), {}, Weighing({}, {}), {}, {}, rows)
    lineage = rows.where(rows < LABELLED, -1)[:, None].repeat(1, 2)
    training = TrainingSet(truth[:LABELLED], list, rows[:LABELLED], rows[:LABELLED], lineage)
    networks = [StoredVectors("", own, [WIDTH]) for own in (source, torch.randn(len(truth), WIDTH))]
    return Folds(DepthHead([WIDTH], 3), lesson, training, networks)


def test_a_trial_is_a_weighted_ridge_regression_on_images_other_than_its_judges(folds):
    fold = folds.each[2]
    trial = Trial.of(folds, fold, folds.embeddings)
    weigher = ImageWeigher(trial.evidence.shape[1], 2).requires_grad_(False)
    weigher.last.weight.normal_(std=0.3)
    factors, shifts = weigher(trial.evidence, trial.votes)
    assert not torch.isin(fold.judged, fold.kept).any() and factors.std() > 0.1 and shifts.abs().max() > 0.1
    ridge = Ridge(WIDTH).fit(folds.embeddings[fold.kept], trial.votes.sum(0) + shifts, trial.weights * factors)
    assert trial.logits(weigher).numpy() == pytest.approx(
        ridge.predict(folds.embeddings[fold.judged]), abs=1e-3
    )


def test_it_starts_from_the_fixed_weights():
    weights, shifts = ImageWeigher(4, 2)(torch.randn(5, 4), torch.randn(2, 5, 3))
    assert weights.tolist() == [1] * 5 and not shifts.any()


def test_images_that_mislead_the_head_lose_their_weight(folds):
    own, foreign = learn_image_weights(folds)[0][LABELLED:].split(OWN)
    assert foreign.mean() < own.mean() / 3
