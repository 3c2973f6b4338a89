"""The mean of the teachers' probabilities."""

from torch import Tensor

from datamodules import ImageDataModule
from fewdistill.results import voted_logits
from fewdistill.run_folder import Run

NEEDS_TEACHERS = True


def logits(run: Run, data: ImageDataModule) -> Tensor:
    return voted_logits(run, "test")
