"""Weighted ridge regression, whose held-out predictions need no second fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from fewdistill_core.fitting.folds import Fold

_MIXTURES = 32  # of the targets, by which the penalty is chosen where there are more
_ENOUGH_ROWS = 1500  # to choose it by
_STRIDES = (4, 2, 1)  # through the penalties, each about the best so far


def regression(features: Tensor, targets: Tensor, weights: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    """The slopes and the intercept, which is never shrunk. Gradients reach the weights and the targets."""
    weights, targets = weights.to(features), targets.to(features)
    centre, level = weights @ features / weights.sum(), weights @ targets / weights.sum()
    weighted = (centred := features - centre) * weights[:, None]
    gram = (weighted.T @ centred).double() + penalty * torch.eye(len(centre))
    slopes = torch.linalg.solve(gram, (weighted.T @ (targets - level)).double()).to(features)
    return slopes, level - centre @ slopes


class Ridge:
    """The same, where the penalty is to be chosen: one decomposition serves them all."""

    def __init__(self, features: Tensor, targets: Tensor, weights: Tensor) -> None:
        self.targets, self.roots, self.shares = targets, weights.sqrt()[:, None], weights / weights.sum()
        self.centre, self.level = self.shares @ features, self.shares @ targets
        self.scaled, self.centred = self.roots * (features - self.centre), self.roots * (targets - self.level)
        self.left, self.squares = _left_singular(self.scaled)
        self.basis = torch.cat([self.left, self.shares.sqrt()[:, None]], 1)

    def fitted(self, penalty: float) -> tuple[Tensor, Tensor]:
        """The slopes and the intercept."""
        slopes = self.scaled.T @ (self.left @ (self.left.T @ self.centred / (self.squares + penalty)[:, None]))
        return slopes, self.level - self.centre @ slopes

    def best_penalty(self, penalties: Sequence[float], folds: Sequence[Fold]) -> float:
        """The one whose held-out predictions correlate best with the targets.

        They are scaled afterwards. By their error, a weak signal would lose to predicting the mean.
        """
        targets, counts = self.targets, torch.stack([fold.answered for fold in folds]).sum(1)
        if targets.shape[1] > _MIXTURES:
            mixing = torch.randn(targets.shape[1], _MIXTURES, generator=torch.Generator().manual_seed(0))
            targets = targets @ mixing.double()
        folds = folds[: 1 + int((counts.cumsum(0) < _ENOUGH_ROWS).sum())]
        rows, blocks = torch.stack([fold.answered for fold in folds]).any(0), self._blocks(folds)
        shares = self.shares[rows] / self.shares[rows].sum()

        def deviations(values: Tensor) -> Tensor:
            return F.normalize(
                (shares.sqrt()[:, None] * (values[rows] - shares @ values[rows])).flatten(), dim=0
            )

        wanted = deviations(targets)

        @cache
        def correlation(at: int) -> float:
            return (deviations(self._held_out(penalties[at], blocks, targets)) @ wanted).item()

        best = max(range(0, len(penalties), _STRIDES[0]), key=correlation)
        for stride in _STRIDES[1:]:
            near = (at for at in (best, best - stride, best + stride) if 0 <= at < len(penalties))
            best = max(near, key=correlation)
        return penalties[best]

    def held_out(self, penalty: float, folds: Sequence[Fold]) -> Tensor:
        """Each row's prediction by a fit without its fold, moved to the level of the fit to every row."""
        return self._held_out(penalty, self._blocks(folds), self.targets)

    def _held_out(self, penalty: float, blocks: Sequence["_Block"], targets: Tensor) -> Tensor:
        kept, deviations = self.squares / (self.squares + penalty), targets - self.shares @ targets
        centred = self.roots * deviations
        residuals = centred - self.left @ (kept[:, None] * (self.left.T @ centred))
        predictions = torch.zeros_like(targets)
        for block in blocks:
            errors = block.errors(F.pad(kept, (0, 1), value=1), residuals[block.rows]) / self.roots[block.rows]
            shares = self.shares[block.rows][:, None]
            drift = shares @ deviations[block.rows] / (1 - shares.sum(2, keepdim=True))
            predictions[block.rows[block.answered]] = (targets[block.rows] - errors + drift)[block.answered]
        return predictions

    def _blocks(self, folds: Sequence[Fold]) -> list["_Block"]:
        answered, withheld = map(torch.stack, zip(*folds, strict=True))
        sizes, blocks = withheld.sum(1), []
        for size in sizes.unique():
            rows = withheld[sizes == size].nonzero()[:, 1].view(-1, int(size))
            blocks.append(_Block(rows, answered[sizes == size].gather(1, rows), self.basis[rows]))
        return blocks


@dataclass
class _Block:
    """Folds that withhold equally many rows."""

    rows: Tensor  # (folds, size)
    answered: Tensor
    basis: Tensor  # (folds, size, directions)

    def errors(self, kept: Tensor, residuals: Tensor) -> Tensor:
        """(I - H)⁻¹ r, with H their block of the hat matrix, solved over the rows or the fewer directions."""
        size, directions = self.basis.shape[1:]
        if size <= directions:
            return torch.linalg.solve(torch.eye(size) - (self.basis * kept) @ self.basis.mT, residuals)
        return residuals + self.basis @ torch.linalg.solve(
            (1 / kept).diag() - self._gram, self.basis.mT @ residuals
        )

    @cached_property
    def _gram(self) -> Tensor:
        return self.basis.mT @ self.basis


def _left_singular(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Its left singular vectors and squared singular values, by the quicker way of a Gram matrix."""
    is_wide = len(matrix) <= matrix.shape[1]
    squares, vectors = torch.linalg.eigh(matrix @ matrix.T if is_wide else matrix.T @ matrix)
    real = squares > 1e-10 * squares[-1]
    squares, vectors = squares[real], vectors[:, real]
    return vectors if is_wide else matrix @ (vectors / squares.sqrt()), squares
