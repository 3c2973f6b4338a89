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

    def about(self, rows: Tensor, **values: Tensor | None) -> "Judgement":
        """With those fields set for the images of those indices."""
        given = {name: tensor for name, tensor in values.items() if tensor is not None}
        return replace(self, **{name: _table(rows, given[name], name == "weights") for name in given})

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
