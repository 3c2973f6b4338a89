"""The real optimisers and their schedule."""

import math
from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

OptimizerName = Literal["sgd", "adamw"]
_WARMUP_SHARE = 0.05


def build_optimizer(
    name: OptimizerName, parameters: Iterable[Tensor], lr: float, weight_decay: float
) -> Optimizer:
    listed = list(parameters)
    if name == "sgd":
        # On a CPU, the fused kernel would first copy every channels-last tensor.
        return torch.optim.SGD(listed, lr, momentum=0.9, weight_decay=weight_decay, fused=listed[0].is_cuda)
    return _AdamW(listed, lr, weight_decay=weight_decay, fused=True)


class _AdamW(torch.optim.AdamW):
    """Shows the fused kernel channels-last tensors in their memory's order, which spares it copying them."""

    def _init_group(self, group: dict[str, Any], *columns: list[Tensor]) -> bool:
        has_complex = super()._init_group(group, *columns)
        for number, weight in enumerate(list(columns[0])):
            if weight.ndim == 4 and not weight.is_contiguous():
                for column in columns[:4]:  # weights, gradients and the two moments
                    column[number] = column[number].permute(0, 2, 3, 1)
        return has_complex


def lr_factor(step: int, total_steps: int) -> float:
    """A linear warm-up times a cosine decay. It has no state, so a resumed run needs none."""
    warmup = min(1.0, (step + 1) / max(1.0, _WARMUP_SHARE * total_steps))
    return warmup * 0.5 * (1 + math.cos(math.pi * step / total_steps))


class JointOptimizer(Optimizer):
    """Several optimisers as one, a parameter group each.

    A GradScaler then unscales and skips them together, and a Trainer counts one step per batch.
    """

    def __init__(self, *parts: Optimizer) -> None:
        super().__init__([part.param_groups[0] for part in parts], {})
        self.parts = parts
        self._share_state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._share_state()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for part in self.parts:
            part.step()
        return loss

    def _share_state(self) -> None:
        for part, group in zip(self.parts, self.param_groups, strict=True):
            part.param_groups, part.state = [group], self.state
