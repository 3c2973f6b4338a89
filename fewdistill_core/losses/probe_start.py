"""A student that starts from its probe: its head is fitted in closed form before training, and again after."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from fewdistill_core.losses.closed_form import fit_head, joined
from fewdistill_core.losses.cross_validation import HeldOut, cross_validate
from fewdistill_core.losses.loss import Lesson, Loss
from fewdistill_core.networks import Network
from fewdistill_core.networks.head import DepthHead
from fewdistill_core.networks.layer_rates import hold_frozen_statistics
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

    def __init__(self, network: Network, head: DepthHead) -> None:
        self.network, self.head = network.eval(), head
        state = network.body.state_dict().items()
        self._first = {
            n: own.clone() for n, own in state if own.is_floating_point() and not n.startswith("depth_head.")
        }
        self.training: TrainingSet | None = None  # without it, nothing is cross-validated
        self.held_out: HeldOut | None = None

    def begin(
        self, lessons: Iterable[Lesson] | None, losses: Sequence[Loss], sources: Sequence[Source]
    ) -> None:
        """Without lessons, training resumes and the head is fitted already."""
        if lessons is not None:
            self.network.eval()
            lesson = fit_head(self.head, joined(lessons), losses)
            if self.training and self.training.lineage is not None:
                stored = {own.name: own for source in sources for own in source.stored_vectors()}
                found = cross_validate(self.head, lesson, self.training, list(stored.values()))
                self.held_out = found if len(found.rows) else None
        hold_frozen_statistics(self.network)

    @torch.no_grad()
    def finish(self, lessons: Iterable[Lesson] | None) -> None:
        """Without lessons, the head stays as it was trained."""
        state = self.network.eval().body.state_dict()
        kept = _KEPT * (share_of_training(self.training.labels) if self.training else 1)
        for name, first in self._first.items():
            state[name].lerp_(first.to(state[name]), 1 - kept)
        if lessons is not None:
            fit_head(self.head, joined(lessons))
