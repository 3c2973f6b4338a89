"""The mean of the teachers' probabilities."""

from torch import Tensor

from datamodules import ImageDataModule
from fewdistill.runs.folder import Run
from fewdistill.runs.results import voted_logits

NEEDS_TEACHERS = True


def logits(run: Run, data: ImageDataModule) -> Tensor:
    return voted_logits(run, "test")
