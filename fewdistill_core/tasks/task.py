"""What every kind of task says of its labels: their targets, head, loss, decision and figures."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np
from torch import Tensor

from fewdistill_core.answers import Answers
from fewdistill_core.fitting.fit import Objective
from fewdistill_core.verdict import Reason, Verdict


class Task(Objective):
    """A subclass writes the methods that raise. It holds no state, so its name is all that a student keeps."""

    has_classes: ClassVar[bool] = False  # its outputs are its images' classes, as the paper's stages need
    decision: ClassVar[str] = "values"  # among `deploy.decisions`
    unknown: ClassVar[float] = np.nan  # stands in an image's targets where it has no label

    def class_of(self, label: str) -> str:
        """By which splits, folds and batches are balanced."""
        return "all"

    def outputs(self, classes: Sequence[str]) -> list[str]:
        """The names of the head's outputs."""
        raise NotImplementedError

    def targets(self, labels: Sequence[str], outputs: Sequence[str]) -> np.ndarray:
        """From labels as they were written."""
        raise NotImplementedError

    def losses(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each image's loss, and how much of its target is known. `targets` may be beliefs."""
        raise NotImplementedError

    def soft_losses(self, logits: Tensor, answers: Tensor, temperature: float) -> Tensor:
        """Each image's, against its teachers' answers."""
        raise NotImplementedError

    def temperature(self, held_out: Answers) -> float:
        return 1.0

    def decide(self, logits: Tensor) -> Tensor:
        """What the student and its exports give."""
        return logits

    def hits(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Which images are answered rightly. Accuracies and their intervals count these."""
        raise NotImplementedError

    def verdict(
        self, saved: Mapping[str, Tensor], outputs: Sequence[str], shortcuts: Sequence[Reason]
    ) -> Verdict:
        """On a student's stored answers."""
        raise NotImplementedError
