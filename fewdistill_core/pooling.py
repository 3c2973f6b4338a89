"""Adaptive average pooling, from operations that are deterministic on CUDA and take any size on MPS."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def averaged_to(maps: Tensor, size: Sequence[int]) -> Tensor:
    (height, width), (rows, columns) = maps.shape[-2:], size
    if (height, width) == (rows, columns):
        return maps
    if height % rows == 0 and width % columns == 0:
        return F.avg_pool2d(maps, (height // rows, width // columns))
    return _windows(height, rows).T.to(maps) @ maps @ _windows(width, columns).to(maps)


def _windows(length: int, count: int) -> Tensor:
    """(length, count): each position's share in each mean."""
    return F.adaptive_avg_pool1d(torch.eye(length, dtype=torch.float64), count)
