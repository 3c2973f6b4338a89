import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import minimize
from scipy.special import softmax

from fewdistill_core.batches import NO_LABEL
from fewdistill_core.fitting.calibration import calibrating_factors
from fewdistill_core.fitting.fit import Recipe, fit
from fewdistill_core.fitting.judgement import Judgement
from fewdistill_core.fitting.label_noise import LabelNoise
from fewdistill_core.losses import LabelLoss, Lesson, SoftLabelLoss
from fewdistill_core.networks import Outputs
from fewdistill_core.sources import Targets
from fewdistill_core.sources.weighing import Weighing
from fewdistill_core.tasks import ONE_LABEL
from support.vectors import examples, features

WIDTH = 60


def flipped(truth, share):
    classes = int(truth.max()) + 1
    return (truth + torch.randint(1, classes, truth.shape) * (torch.rand(len(truth)) < share)) % classes


def drawn(share, images=4000):
    """Logits under which the true class has just the probability that they give it."""
    torch.manual_seed(0)
    logits = 4 * torch.randn(images, 5)
    return logits, flipped(logits.softmax(1).multinomial(1)[:, 0], share)


def clusters(truth, signal=4.0):
    return torch.randn(len(truth), WIDTH) + signal * F.one_hot(truth, WIDTH)


def panel(vectors, labels, corrects=True):
    return fit(ONE_LABEL, [features(vectors)], examples(labels), Recipe(corrects)).panel


def test_the_share_and_the_scale_are_the_most_likely_and_near_the_truth():
    logits, labels = drawn(0.2)

    def loss(own):
        given = softmax(own[1] * logits.double().numpy() / 2, 1)[np.arange(len(labels)), labels]
        return -np.log((1 - own[0]) * given + own[0] / 4 * (1 - given)).mean()

    found, best = LabelNoise.of(logits / 2, labels), minimize(loss, [0.1, 1], bounds=[(0.01, 0.5), (0.1, 9)])
    assert [found.share, found.scale] == pytest.approx(best.x, rel=0.04)
    assert [found.share, found.scale] == pytest.approx([0.2, 2], rel=0.15) and found.is_real
    assert found.loss(logits / 2, labels).item() == pytest.approx(best.fun, abs=1e-3)


def test_hard_images_are_not_taken_for_wrong_labels():
    logits, labels = drawn(0)
    assert (logits.argmax(1) != labels).float().mean() > 0.15 and not LabelNoise.of(logits, labels).is_real


def test_beliefs_follow_bayes_rule():
    beliefs = LabelNoise(0.2, 1).beliefs(torch.tensor([[0.1, 0.7, 0.2]]).log(), torch.tensor([0]))
    assert beliefs[0].tolist() == pytest.approx([0.08 / 0.17, 0.07 / 0.17, 0.02 / 0.17])


def test_certain_beliefs_calibrate_as_labels_do():
    logits, labels = drawn(0, 200)
    assert calibrating_factors([logits], F.one_hot(labels).float())[0] == pytest.approx(
        calibrating_factors([logits], labels)[0], rel=1e-3
    )


def test_flipped_labels_are_corrected_and_new_images_gain():
    torch.manual_seed(0)
    truth = torch.arange(120) % 6
    vectors, labels, new = clusters(truth), flipped(truth, 0.2), clusters(truth.repeat(10))
    mended, plain = panel(vectors, labels), panel(vectors, labels, corrects=False)
    assert plain.beliefs is None and (mended.beliefs.argmax(1) != truth).sum() < (labels != truth).sum() / 3
    ours, theirs = (
        (own.probes[0].probe(new).argmax(1) == truth.repeat(10)).float().mean() for own in (mended, plain)
    )
    assert ours > theirs + 0.03


@pytest.mark.parametrize("sizes", [[20] * 5, [200, 20, 8], [30, 30, 2, 1, 1, 1], [40, 40]])
@pytest.mark.parametrize("signal", [0, 2, 6])
def test_right_labels_stand_but_for_chance(sizes, signal):
    torch.manual_seed(0)
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    doubted = sum(panel(clusters(labels, signal), labels).beliefs is not None for _ in range(10))
    assert doubted <= (0 if signal == 6 else 2)


def test_two_clear_classes_with_wrong_labels_do_not_pass_for_unclear_ones():
    torch.manual_seed(0)
    truth = torch.arange(80) % 2
    vectors, labels = torch.randn(80, WIDTH) + 2 * truth[:, None], flipped(truth, 0.2)
    assert torch.equal(panel(vectors, labels).beliefs.argmax(1), truth)


def test_a_tiny_class_and_one_that_the_network_cannot_see_keep_their_labels_among_wrong_ones():
    torch.manual_seed(0)
    truth = torch.arange(160) % 4
    vectors = clusters(torch.cat([truth, torch.arange(12) % 4, torch.tensor([0, 1])]), 6)
    labels = torch.cat([flipped(truth, 0.2), torch.tensor([4] * 12 + [5] * 2)])
    assert torch.equal(panel(vectors, labels).beliefs[160:], F.one_hot(labels[160:]).float())


def test_the_losses_take_beliefs_for_labels_and_weigh_each_image():
    torch.manual_seed(0)
    ours, theirs, shifts, weights = torch.randn(4, 3), torch.randn(4, 3), torch.randn(4, 3), torch.rand(4)
    beliefs, rows = torch.rand(2, 3).softmax(1), torch.tensor([1, 7, 0, 9])
    judgement = (
        Judgement().about(torch.tensor([1, 0]), beliefs=beliefs).about(rows, weights=weights, shifts=shifts)
    )
    labels, targets = torch.tensor([2, NO_LABEL, 2, NO_LABEL]), {"a": Targets(theirs)}
    lesson = Lesson(labels, Outputs(ours, []), targets, Weighing.equal(["a"]), {}, {}, rows).judged_by(
        judgement
    )
    entropies = -(beliefs * ours[::2].log_softmax(1)).sum(1)
    assert LabelLoss()(lesson).item() == pytest.approx(np.average(entropies, weights=weights[::2]))
    wanted = (theirs + shifts).softmax(1)
    divergences = (wanted * (wanted.log() - ours.log_softmax(1))).sum(1)
    assert SoftLabelLoss(1, 1)(lesson).item() == pytest.approx((weights * divergences).mean().item())
    assert lesson.likeliest_labels().tolist() == [beliefs[0].argmax(), NO_LABEL, beliefs[1].argmax(), NO_LABEL]
