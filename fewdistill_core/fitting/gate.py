"""Which images a student passes on to a second network, and how their two answers are joined."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

SHARES = [step / 20 for step in range(21)]  # of the images passed on, at which a run measures the gain


@dataclass(frozen=True)
class Gate:
    """All logits are calibrated, so an answer is calibrated on either side of it."""

    unsureness: float  # above which an image is passed on
    says: list[float]  # of the first network's logits and the second's, in their sum

    @classmethod
    def passing(cls, share: float, unsureness: Tensor, says: list[float]) -> Self:
        """That share of these images, as far as ties allow."""
        bounds = torch.cat([unsureness.sort(descending=True).values, torch.tensor([-1.0])])
        at = int(share * len(unsureness))
        return cls(bounds[max(0, at - 1) : at + 1].mean().item() if at else 1.0, says)

    def joined(self, first: Tensor, second: Tensor) -> Tensor:
        return self.says[0] * first + self.says[1] * second


def safe_share(share: float, images: int) -> float:
    """So many images fix a share only roughly, and one standard error keeps most runs within their budget."""
    share = min(max(share, 0), 1)
    return max(0, share - (share * (1 - share) / images) ** 0.5)


def held_out_on_altered(held_out: Tensor, fitted: Tensor, altered: Tensor) -> Tensor:
    """What `held_out` would be on altered images, where a probe's own logits go from `fitted` to `altered`.

    Some of that shift only forgets what the probe learnt by heart, which a held-out answer never had.
    """
    shifts, by_heart = altered - fitted, fitted - held_out
    target, *causes = ((logits - logits.mean(0)).flatten() for logits in (shifts, by_heart, held_out))
    forgotten = -(torch.stack(causes, 1).pinverse() @ target)[0].clamp(-1, 0)
    return held_out + shifts + forgotten * by_heart
