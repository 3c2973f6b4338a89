"""The real optimisers and their schedule."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

OptimizerName = Literal["sgd", "adamw"]
_WARMUP_SHARE = 0.05


def build_optimizer(
    name: OptimizerName,
    parameters: Iterable[Tensor],
    lr: float,
    weight_decay: float,
    shares: Mapping[Tensor, float] | None = None,
) -> Optimizer:
    """A group for each share of `lr`, the largest first. A parameter that `shares` lacks gets all of it."""
    by_share = defaultdict(list)
    for parameter in parameters:
        by_share[(shares or {}).get(parameter, 1.0)].append(parameter)
    groups: list[dict[str, Any]] = [
        {"params": by_share[share], "lr": lr * share, "share": share}
        for share in sorted(filter(None, by_share), reverse=True)
    ]
    if name == "sgd":
        # On a CPU, the fused kernel would first copy every channels-last tensor.
        fused = groups[0]["params"][0].is_cuda
        return torch.optim.SGD(groups, lr, momentum=0.9, weight_decay=weight_decay, fused=fused)
    return torch.optim.AdamW(groups, lr, weight_decay=weight_decay, fused=True)


def set_lr(optimizer: Optimizer, lr: float) -> None:
    """Of the first group, and of those that have a share. The others keep their own."""
    for number, group in enumerate(optimizer.param_groups):
        if number == 0 or "share" in group:
            group["lr"] = lr * group.get("share", 1.0)


def lr_factor(step: int, total_steps: int) -> float:
    """A linear warm-up times a cosine decay. It has no state, so a resumed run needs none."""
    warmup = min(1.0, (step + 1) / max(1.0, _WARMUP_SHARE * total_steps))
    return warmup * 0.5 * (1 + math.cos(math.pi * step / total_steps))


class JointOptimizer(Optimizer):
    """Several optimisers as one.

    A GradScaler then unscales and skips them together, and a Trainer counts one step per batch.
    """

    def __init__(self, *parts: Optimizer) -> None:
        super().__init__([group for part in parts for group in part.param_groups], {})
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
        groups = iter(self.param_groups)
        for part in self.parts:
            part.param_groups, part.state = [next(groups) for _ in part.param_groups], self.state
