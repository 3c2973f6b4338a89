"""What every term of the loss is: a small module from the student's outputs and the targets to a number."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from fewdistill_core.fitting.judgement import Judgement
from fewdistill_core.networks import Outputs
from fewdistill_core.sources import Targets
from fewdistill_core.sources.weighing import Weighing
from fewdistill_core.tasks import ONE_LABEL, Task

_KINDS = ("logits", "embedding")


@dataclass(frozen=True)
class Lesson:
    """One batch. The mappings are by source, and hold those that teach on this step."""

    labels: Tensor
    student: Outputs
    targets: Mapping[str, Targets]
    weighing: Weighing
    errors: Mapping[str, Sequence[Tensor]]  # of the matched maps, (B, channels) per pair
    transfer_weights: Mapping[str, Sequence[Tensor]]  # λ * w, of the same shapes
    rows: Tensor | None = None  # the batch's indices
    judgement: Judgement = field(default_factory=Judgement)  # of these images
    task: Task = ONE_LABEL

    @classmethod
    def joined(cls, lessons: Iterable["Lesson"]) -> "Lesson":
        """As one batch, without the maps."""
        first, *_ = parts = [replace(lesson, student=replace(lesson.student, maps=[])) for lesson in lessons]

        def whole(column: Iterable[Tensor | None]) -> Any:
            tensors = [tensor for tensor in column if tensor is not None]
            return torch.cat(tensors) if tensors else None

        targets = {
            name: Targets(*(whole(getattr(part.targets[name], kind) for part in parts) for kind in _KINDS))
            for name in first.targets
        }
        student = Outputs(torch.empty(0), [], whole(part.student.embedding for part in parts))
        labels, rows = whole(part.labels for part in parts), whole(part.rows for part in parts)
        return replace(first, labels=labels, student=student, targets=targets, rows=rows)

    def judged_by(self, judgement: Judgement) -> "Lesson":
        return replace(self, judgement=judgement.at(self.rows, self.labels.device))

    def likeliest_labels(self) -> Tensor:
        beliefs = self.judgement.beliefs
        return self.labels if beliefs is None else beliefs.argmax(1).where(beliefs.any(1), self.labels)

    def pooled_logits(self) -> Tensor | None:
        terms = [
            self.weighing.weights[name] * targets.logits
            for name, targets in self.targets.items()
            if targets.logits is not None
        ]
        terms += [] if self.judgement.shifts is None else [self.judgement.shifts]
        return sum(terms[1:], terms[0]) if terms else None


class Loss(nn.Module):
    """Its own parameters train with the student's, and stay out of the student's artifact."""

    name: str  # it is logged as NAME_loss

    def __init__(self, weight: float = 1.0) -> None:
        super().__init__()
        self.weight = weight  # the distiller multiplies by it

    def forward(self, lesson: Lesson) -> Tensor | None:
        """None where this batch has nothing for it."""
        raise NotImplementedError

    def start(self, lesson: Lesson, regress: Callable[[nn.Linear, Tensor], None]) -> None:
        """Called once if the student starts from its probe, with all its images as one batch without maps.

        `regress` fits a linear map from the student's embedding to some targets.
        """
