"""The one loop from images to a frozen network's vectors."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fewdistill_core.errors import require
from fewdistill_core.networks import Network


class Features(NamedTuple):
    vectors: Tensor  # (images, the sum of the widths)
    widths: list[int]  # of its depths, the shallowest first

    def at(self, rows: Tensor) -> "Features":
        return Features(self.vectors[rows], self.widths)


@torch.no_grad()
def vectors_of(network: Network, batches: Iterable[Tensor]) -> Iterator[Tensor]:
    for images in batches:
        vectors = network(images.to(network.mean.device)).pooled().float().cpu()
        require(
            vectors.isfinite().all(), f"The embeddings of {network.spec and network.spec.name} are not finite."
        )
        yield vectors


def features_of(network: Network, batches: Iterable[Tensor]) -> Features:
    return Features(torch.cat([*vectors_of(network, batches)]), network.widths)
