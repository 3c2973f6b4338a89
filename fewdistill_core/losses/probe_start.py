"""A student that starts from its probe: its head is fitted in closed form before training, and again after."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from fewdistill_core.losses.closed_form import fit_head, fit_to_labels, joined, standardised_anew
from fewdistill_core.losses.cross_validation import Folds, HeldOut
from fewdistill_core.losses.image_weights import learn_image_weights
from fewdistill_core.losses.judgement import Judgement
from fewdistill_core.losses.loss import Lesson, Loss
from fewdistill_core.networks import Network
from fewdistill_core.networks.head import DepthHead
from fewdistill_core.sources import Source, TrainingSet

_KEPT = 0.75  # of the way from the starting weights, which training on few images wears down
_MOST_UNEVEN = 0.05  # as 9 images against 90 are


def share_of_training(labels: Tensor) -> float:
    """How much of what training changes in the layers is safe to keep, from 0 to 1.

    Layers learn a class of n images by heart to a degree of about 1/n, and then miss new images of it.
    That does no harm while all suffer alike, so what counts is how far the classes fall behind the largest.
    """
    sizes = labels.unique(return_counts=True)[1]
    return max(0.0, 1 - (1 / sizes - 1 / sizes.max()).mean().item() / _MOST_UNEVEN)


class ProbeStart:
    """`lessons` are one lazy pass over the training images, which this runs in eval mode."""

    def __init__(
        self, network: Network, head: DepthHead, weighs_images: bool = False, self_trains: bool = False
    ) -> None:
        self.self_trains = self_trains
        self.network, self.head, self.weighs_images = network.eval(), head, weighs_images
        state = network.body.state_dict().items()
        self._first = {
            n: own.clone() for n, own in state if own.is_floating_point() and not n.startswith("depth_head.")
        }
        self.training: TrainingSet | None = None  # without it, nothing is cross-validated
        self.held_out: HeldOut | None = None

    def begin(
        self, lessons: Iterable[Lesson], losses: Sequence[Loss], sources: Sequence[Source], judgement: Judgement
    ) -> Judgement:
        """It returns `judgement`, with what the frozen student has to add."""
        self.network.eval()
        lesson, training = standardised_anew(self.head, joined(lessons)), self.training
        if (answers := lesson.pooled_logits()) is None:
            judgement = fit_to_labels(self.head, lesson, training)
        if training and training.lineage is not None:
            stored = {own.name: own for source in sources for own in source.stored_vectors()}
            self_trains = self.self_trains and bool(stored or not sources)  # a live source cannot be refitted
            folds = Folds(self.head, lesson, training, list(stored.values()), self_trains)
            self.held_out = found if len((found := folds.held_out()).rows) else None
            if folds.self_trains:
                judgement = judgement.shifted(folds.rows, folds.shifts(answers))
            if self.weighs_images:
                weights, shifts = learn_image_weights(folds)
                judgement = judgement.with_weights(folds.rows, weights).shifted(folds.rows, shifts)
        fit_head(self.head, lesson.judged_by(judgement), losses)
        return judgement

    @torch.no_grad()
    def finish(self, lessons: Iterable[Lesson] | None, judgement: Judgement) -> None:
        """Without lessons, the head stays as it was trained."""
        state = self.network.eval().body.state_dict()
        kept = _KEPT * (share_of_training(self.training.labels) if self.training else 1)
        for name, first in self._first.items():
            state[name].lerp_(first.to(state[name]), 1 - kept)
        if lessons is not None:
            fit_head(self.head, joined(lessons).judged_by(judgement))
