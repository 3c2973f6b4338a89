"""Frozen 3x3 convolutions on maps of one Winograd tile, with fewer multiplications (Lavin and Gray, 2016)."""

from functools import cache

import torch
from torch import Tensor

from fewdistill_core.networks.convolutions import SmallMapConv2d

_POINTS = (0, 1, -1, 2, -2)


@cache
def _transforms(side: int) -> tuple[Tensor, ...]:
    """Of the weights, of the inputs and to the outputs, each for both dimensions at once."""

    def evaluation(coefficients: int) -> Tensor:  # of a polynomial, at the points and at infinity
        finite = torch.tensor(_POINTS[: side + 1], dtype=torch.float64)[:, None] ** torch.arange(coefficients)
        return torch.cat([finite, torch.eye(coefficients, dtype=torch.float64)[-1:]])

    matrices = evaluation(3), evaluation(side + 2).inverse().T[:, 1:-1], evaluation(side).T  # padding is zero
    return tuple(torch.kron(matrix.contiguous(), matrix.contiguous()).float() for matrix in matrices)


class FrozenConv2d(SmallMapConv2d):
    """Its weights must not change: their transform is kept from the first call."""

    _kept: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        side = x.shape[2]
        is_one_tile = x.shape[2:] in ((2, 2), (4, 4)) and self.stride == (1, 1)
        if not is_one_tile or self.dtype_on_cpu(x) != torch.float32:  # the transforms magnify rounding
            return super().forward(x)
        of_weights, of_inputs, to_outputs = _transforms(side)
        if self._kept is None or len(self._kept) != len(of_weights):
            taps = self.weight.permute(2, 3, 1, 0).reshape(9, -1)
            self._kept = (of_weights @ taps).view(-1, self.in_channels, self.out_channels)
        inputs = of_inputs @ x.permute(2, 3, 0, 1).reshape(side**2, -1)
        products = inputs.view(len(inputs), len(x), -1) @ self._kept  # ((side + 2)², B, C)
        outputs = (to_outputs @ products.flatten(1)).view(side, side, len(x), -1).permute(2, 3, 0, 1)
        outputs = outputs.contiguous(memory_format=torch.channels_last)
        return outputs if self.bias is None else outputs.add_(self.bias[:, None, None])
