"""What held-out evidence says of single images."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Judgement:
    """Tables by batches' indices. Each is None where there is nothing to say."""

    beliefs: Tensor | None = None  # in each class, in place of the label; zeros where there is none
    weights: Tensor | None = None  # of the image's losses, with a mean of 1
    shifts: Tensor | None = None  # of the sources' pooled logits

    @classmethod
    def of_labels(cls, beliefs: Tensor | None, rows: Tensor | None) -> "Judgement":
        """`rows` are the indices of the images that `beliefs` are about."""
        if beliefs is None or rows is None:
            return cls()
        return cls(_table(rows, beliefs, 0))

    def with_weights(self, rows: Tensor, weights: Tensor) -> "Judgement":
        return replace(self, weights=_table(rows, weights, 1))

    def shifted(self, rows: Tensor, shifts: Tensor) -> "Judgement":
        return replace(self, shifts=_table(rows, shifts, 0))

    def tensors(self) -> dict[str, Tensor]:
        return {name: table for name, table in vars(self).items() if table is not None}

    def at(self, rows: Tensor | None, device: torch.device) -> "Judgement":
        if rows is None:
            return Judgement()
        tables = self.tensors().items()
        return Judgement(
            **{name: table.cpu()[rows.clamp(max=len(table) - 1)].to(device) for name, table in tables}
        )

    def mean(self, losses: Tensor) -> Tensor:
        """Of one loss per image."""
        return (losses if self.weights is None else losses * self.weights).mean()


def _table(rows: Tensor, values: Tensor, otherwise: float) -> Tensor:
    """Its last row stands for all later indices."""
    table = values.new_full((int(rows.max()) + 2, *values.shape[1:]), otherwise)
    table[rows] = values
    return table
