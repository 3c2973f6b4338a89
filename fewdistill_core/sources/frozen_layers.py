"""The student's own frozen layers, as something whose views can be stored."""

import copy

import torch
from torch import Tensor

from fewdistill_core.networks import freeze
from fewdistill_core.networks.layer_rates import parameters_by_depth
from fewdistill_core.networks.stored import Cut
from fewdistill_core.sources.source import Source, Targets


class FrozenLayers(Source):
    """Its embedding is the row that `cut.tail` starts from."""

    name = "frozen_layers"

    def __init__(self, cut: Cut) -> None:
        super().__init__()
        self.network = freeze(cut.network)
        # The layers after the cut are not run, and must not change its fingerprint as they train.
        for parameter in (own for depth in parameters_by_depth(self.network)[cut.depths :] for own in depth):
            parameter.zero_()
        self._cut, self.embedding_width = copy.copy(cut), sum(cut.widths)
        self._cut.network = self.network

    def prepare(self, device: torch.device, dtype: torch.dtype, sample: Tensor) -> None:
        """In the precision that is deployed, since the head is fitted to what these layers give."""
        self.to(device)

    def forward(self, images: Tensor) -> Targets:
        with torch.autocast(images.device.type, enabled=False):
            return Targets(embedding=self._cut.trunk(images))
