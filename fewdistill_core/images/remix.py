"""New images made from pairs of real ones, for the sources to label."""

from collections.abc import Callable, Container, Sequence
from dataclasses import astuple, dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fewdistill_core.batches import on_device
from fewdistill_core.files import digest_of
from fewdistill_core.images.augment import DRAWS_PER_IMAGE, Augmentation
from fewdistill_core.seeding import generator

_MIN_CROP = 0.25
_COLOUR_JITTER = 0.3
_LARGEST_SHARE = 0.5  # of the second image


@dataclass(frozen=True)
class Remixes:
    """A third are crops, a third have a square of another crop pasted in, and a third blend two crops.

    A remix is the same picture at every image size, so the external network can see it in more detail.
    """

    pairs: np.ndarray  # (remixes, 2), positions among the originals
    draws: Tensor  # (remixes, 3, DRAWS_PER_IMAGE): for either crop, and for joining them
    augmentation: Augmentation

    @classmethod
    def draw(
        cls,
        count: int,
        names: Sequence[str],
        chances: np.ndarray,
        seed: int,
        flip: bool,
        rotate: bool,
        partners: Container[str] | None = None,
    ) -> Self:
        """`names` identify the originals, and `chances` say how often each is used, against the others.

        Each place goes to the original that draws the shortest wait for it, so new ones change few remixes.
        They change fewer still where `partners` names the only originals that may come second.
        """
        pairs, shortest = np.zeros((count, 2), np.int64), np.full((count, 2), np.inf)
        for position, name in enumerate(names if count else ()):
            waits = generator(seed, "remix pairs", name).exponential(1 / chances[position], (count, 2))
            waits[:, 1] += 0 if partners is None or name in partners else np.inf
            pairs[waits < shortest] = position
            shortest = np.minimum(shortest, waits)
        draws = generator(seed, "remix draws").random((count, 3, DRAWS_PER_IMAGE), np.float32)
        return cls(pairs, torch.from_numpy(draws), Augmentation(_MIN_CROP, flip, _COLOUR_JITTER, rotate))

    def __len__(self) -> int:
        return len(self.pairs)

    def names(self, originals: Sequence[str]) -> list[str]:
        """A hash of all that makes each remix."""
        how = astuple(self.augmentation)
        made = zip(self.pairs.tolist(), self.draws.flatten(1).tolist(), strict=True)
        return [digest_of([originals[at] for at in pair], draws, how) for pair, draws in made]

    def images(self, numbers: np.ndarray, originals: Callable[[np.ndarray], Tensor]) -> Tensor:
        """`originals` gives the images at some positions."""
        first, second = (originals(positions) for positions in self.pairs[numbers].T)
        draws = self.draws[torch.from_numpy(numbers)].to(first.device)
        first, second = self.augmentation(first, draws[:, 0]), self.augmentation(second, draws[:, 1])
        return torch.lerp(first, second, _share_of_second(draws[:, 2], first.shape[-2:]))


def images_at(
    positions: np.ndarray, count: int, originals: Callable[[np.ndarray], Tensor], remixes: Remixes | None
) -> Tensor:
    """Among `count` originals and then their remixes."""
    is_remix = positions >= count
    images = originals(np.where(is_remix, 0, positions))
    if remixes and is_remix.any():
        rows = on_device(np.flatnonzero(is_remix), images.device)
        images[rows] = remixes.images(positions[is_remix] - count, originals)
    return images


def _share_of_second(draws: Tensor, size: Sequence[int]) -> Tensor:
    """(B, 1, height, width)"""
    kind, share, x, y = draws[:, :4, None, None, None].unbind(1)
    share = _LARGEST_SHARE * share
    rows, columns = ((torch.arange(count, device=draws.device) + 0.5) / count for count in size)
    side = share.sqrt()
    across, down = columns - x * (1 - side), rows[:, None] - y * (1 - side)
    square = (across >= 0) & (across < side) & (down >= 0) & (down < side)
    return torch.where(kind < 1 / 3, 0, torch.where(kind < 2 / 3, square.float(), share))
