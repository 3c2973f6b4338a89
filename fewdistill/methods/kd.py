"""Classic distillation (Hinton et al., 2015): the teachers' mean probabilities, softened by a temperature."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fewdistill.overrides import Settings
from fewdistill_core.errors import require
from fewdistill_core.networks import Outputs
from lightning_modules import MetaDistiller


def soft_label_loss(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """T² KL(softmax(teacher / T) ‖ softmax(student / T))"""
    ours, theirs = ((logits.float() / temperature).log_softmax(1) for logits in (student, teacher))
    return F.kl_div(ours, theirs, reduction="batchmean", log_target=True) * temperature**2


class SoftLabels(MetaDistiller):
    needs_teachers = True

    def __init__(self, temperature: float = 4.0, weight: float = 1.0, **settings: Any) -> None:
        super().__init__(**settings)
        require(temperature > 0, f"meta_distiller.temperature is {temperature}; it must be above 0.")
        self.temperature, self.weight = temperature, weight

    def extra_losses(
        self, batch: Sequence[Any], student: Outputs, sources: Mapping[str, Outputs]
    ) -> dict[str, Tensor]:
        loss = soft_label_loss(student.logits, sources["merged"].logits, self.temperature)
        return {"soft_label_loss": self.weight * loss}


def settings(shared: Settings) -> Settings:
    return {"meta_distiller": {"class_path": f"{__name__}.SoftLabels", "beta": 0, "external": None}}
