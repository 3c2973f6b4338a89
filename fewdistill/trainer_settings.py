"""Which of the Trainer's settings a stage can honour, and which of them shape its result."""

from collections.abc import Iterator
from contextlib import contextmanager

from pytorch_lightning.utilities.exceptions import MisconfigurationException

from fewdistill.overrides import Settings
from fewdistill_core.errors import FewdistillError, require

SHAPING = ("precision", "gradient_clip_val", "gradient_clip_algorithm", "limit_train_batches")
_CUTTING_SHORT = {
    "fast_dev_run": "Give the stages fewer steps instead.",
    "max_time": "Stop the command with SIGTERM instead, as `timeout` does; repeating it resumes.",
}


def refuse_cutting_short(trainer: Settings) -> None:
    for key, remedy in _CUTTING_SHORT.items():
        require(not trainer.get(key), f"trainer.{key} would save a part-trained stage as finished. {remedy}")


@contextmanager
def as_trainer_error() -> Iterator[None]:
    try:
        yield
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise FewdistillError(f"The trainer's settings cannot be used: {error}") from error
