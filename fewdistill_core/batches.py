"""What DataModules hand to the stages."""

from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

NO_LABEL = -1
_MOST_IN_ONE_FIT = 30_000  # labelled images, and as many others
Rows = TypeVar("Rows", Tensor, range)


class Batch(NamedTuple):
    """A batch of training or evaluation images. The stages also take plain `(images, labels)` pairs."""

    images: Tensor  # (B, 3, H, W) floats from 0 to 1
    labels: Tensor  # (B,), or (B, tasks) for a teacher with several tasks; NO_LABEL where there is none
    indices: np.ndarray  # positions in the split; unlabelled images, then remixes, follow the training split
    view: int | None = None  # which of the recorded views of those images this is
    votes: Tensor | None = None  # in an accuracy, where copies share one


def spread_over(rows: Rows, most: int | None = None) -> Rows:
    """All of them, or an even spread of a great many."""
    return rows[:: max(1, -(-len(rows) // (most or _MOST_IN_ONE_FIT)))]


def to_images(pixels: Tensor) -> Tensor:
    """(B, H, W, 3) bytes to channels-last (B, 3, H, W) floats from 0 to 1."""
    return pixels.permute(0, 3, 1, 2).to(torch.float32).div_(255)


def on_device(array: np.ndarray, device: torch.device) -> Tensor:
    """CUDA has read the array by the time that the call returns. MPS might read it after it was freed."""
    return torch.from_numpy(np.ascontiguousarray(array)).to(device, non_blocking=device.type == "cuda")
