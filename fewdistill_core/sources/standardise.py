"""Per-channel standardisation of feature maps, measured once on training images."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

_VARIANCE_FLOOR = 0.01  # of the mean over channels, so that a dead channel is not blown up


class Standardiser(nn.Module):
    """Holds the mean and deviation of one map's channels."""

    mean: Tensor
    std: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("std", torch.ones(channels, 1, 1))

    def forward(self, feature_map: Tensor, weight: Tensor | float = 1.0) -> Tensor:
        """weight * (map - mean) / std, in one pass over the map."""
        scale = weight / self.std
        return torch.addcmul(-self.mean * scale, feature_map, scale)


@torch.no_grad()
def measure(standardisers: Sequence[Standardiser], batches_of_maps: Iterable[Sequence[Tensor]]) -> None:
    """Set each standardiser from its depth's maps."""
    moments: list[list[Tensor]] = [[] for _ in standardisers]
    sizes = []
    for maps in batches_of_maps:
        sizes.append(len(maps[0]))
        for found, feature_map in zip(moments, maps, strict=True):
            found.append(torch.stack(torch.var_mean(feature_map.float(), (0, 2, 3), correction=0)))
    for standardiser, found in zip(standardisers, moments, strict=True):
        variances, means = torch.stack(found).unbind(1)  # (batches, C) each
        shares = means.new_tensor(sizes)[:, None] / sum(sizes)
        mean = (shares * means).sum(0)
        variance = (shares * (variances + (means - mean) ** 2)).sum(0)
        standardiser.mean.copy_(mean.view(-1, 1, 1))
        standardiser.std.copy_((variance + _VARIANCE_FLOOR * variance.mean() + 1e-12).sqrt().view(-1, 1, 1))
