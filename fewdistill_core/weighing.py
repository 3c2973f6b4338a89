"""How far to believe each source, from its predictions for images that it was not fitted to."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from fewdistill_core.scores import calibrating_scale, smoothed_cross_entropy

_SHARES = torch.linspace(0, 1, 21).tolist()
_LEAST_GAIN = 0.05  # of the better source's loss, that the other must save to be worth running


@dataclass(frozen=True)
class Weighing:
    weights: dict[str, float]  # of each source's logits, in the soft labels
    trust: dict[str, float]  # from 0 to 1; multiplies a source's other losses
    accuracy: dict[str, float] = field(default_factory=dict)  # held out

    @classmethod
    def equal(cls, sources: list[str]) -> "Weighing":
        return cls({name: 1 / len(sources) for name in sources}, dict.fromkeys(sources, 1.0))


def weigh(held_out: Mapping[str, Tensor], labels: Tensor) -> Weighing:
    """Pool one or two sources' logits to predict `labels` best. A row of NaN means no prediction."""
    usable = torch.stack([logits.isfinite().all(1) for logits in held_out.values()]).all(0)
    if not usable.any():
        return Weighing.equal(list(held_out))
    labels, held_out = labels[usable], {name: logits[usable] for name, logits in held_out.items()}
    spreads = {name: logits.var(1).mean().sqrt().item() + 1e-12 for name, logits in held_out.items()}
    first, *others = held_out

    def weights_at(shares: dict[str, float]) -> dict[str, float]:
        # At one spread, a share says how much of the pooled answer is that source's.
        unscaled = {name: share / spreads[name] for name, share in shares.items()}
        scale = calibrating_scale(pooled(held_out, unscaled), labels)
        return {name: scale * weight for name, weight in unscaled.items()}

    def cost(shares: dict[str, float]) -> float:
        loss = smoothed_cross_entropy(pooled(held_out, weights_at(shares)), labels)
        return loss / (1 - _LEAST_GAIN) if all(shares.values()) else loss

    options = [{first: 1 - share, others[0]: share} for share in _SHARES] if others else [{first: 1.0}]
    shares = min(options, key=cost)
    return Weighing(
        weights_at(shares),
        {name: share / max(shares.values()) for name, share in shares.items()},
        {name: (logits.argmax(1) == labels).float().mean().item() for name, logits in held_out.items()},
    )


def pooled(logits: Mapping[str, Tensor], weights: Mapping[str, float]) -> Tensor:
    return torch.stack([weights[name] * own for name, own in logits.items()]).sum(0)


def soft_label_loss(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """T² KL(softmax(teacher / T) ‖ softmax(student / T))"""
    ours, theirs = ((logits.float() / temperature).log_softmax(1) for logits in (student, teacher))
    return F.kl_div(ours, theirs, reduction="batchmean", log_target=True) * temperature**2
