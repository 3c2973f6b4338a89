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
    if name == "sgd":
        return torch.optim.SGD(parameters, lr, momentum=0.9, weight_decay=weight_decay, fused=True)
    return torch.optim.AdamW(parameters, lr, weight_decay=weight_decay, fused=True)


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
