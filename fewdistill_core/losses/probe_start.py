"""A student that starts from its probe: its head is fitted in closed form before training, and again after."""

from collections.abc import Iterable, Sequence

import torch

from fewdistill_core.losses.closed_form import fit_head
from fewdistill_core.losses.loss import Lesson, Loss
from fewdistill_core.networks import Network
from fewdistill_core.networks.head import DepthHead
from fewdistill_core.networks.layer_rates import hold_frozen_statistics

_RETURN = 0.5  # of the way back to the starting weights, which training on few images wears down


class ProbeStart:
    """`lessons` are one lazy pass over the training images, which this runs in eval mode."""

    def __init__(self, network: Network, head: DepthHead) -> None:
        self.network, self.head = network.eval(), head
        state = network.body.state_dict().items()
        self._first = {
            n: own.clone() for n, own in state if own.is_floating_point() and not n.startswith("depth_head.")
        }

    def begin(self, lessons: Iterable[Lesson] | None, losses: Sequence[Loss]) -> None:
        """Without lessons, training resumes and the head is fitted already."""
        if lessons is not None:
            self.network.eval()
            fit_head(self.head, lessons, losses)
        hold_frozen_statistics(self.network)

    @torch.no_grad()
    def finish(self, lessons: Iterable[Lesson] | None) -> None:
        """Without lessons, the head stays as it was trained."""
        state = self.network.eval().body.state_dict()
        for name, first in self._first.items():
            state[name].lerp_(first.to(state[name]), _RETURN)
        if lessons is not None:
            fit_head(self.head, lessons)
