"""The Trainer's settings: which a stage can honour, which shape its result, and how it meets a cluster."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager

from jsonargparse import ArgumentError, ArgumentParser
from pytorch_lightning import Trainer
from pytorch_lightning.plugins.environments import ClusterEnvironment, LightningEnvironment, SLURMEnvironment
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from fewdistill.settings.overrides import Settings
from fewdistill_core.errors import FewdistillError, require

SHAPING = ("precision", "gradient_clip_val", "gradient_clip_algorithm", "limit_train_batches")
_CUTTING_SHORT = {
    "fast_dev_run": "Give the stages fewer steps instead.",
    "max_time": "Stop the command with SIGTERM instead, as `timeout` does; repeating it resumes.",
}


def check_types(trainer: Settings) -> None:
    if trainer:
        (parser := ArgumentParser(exit_on_error=False)).add_class_arguments(Trainer)
        with as_trainer_error():
            parser.parse_object(copy.deepcopy(trainer))  # it edits nested values


def refuse_cutting_short(trainer: Settings) -> None:
    for key, remedy in _CUTTING_SHORT.items():
        require(not trainer.get(key), f"trainer.{key} would save a part-trained stage as finished. {remedy}")
    require(
        not any(word in str(trainer.get("strategy")) for word in ("spawn", "fork", "notebook")),
        "That trainer.strategy would lose the student's best weights and its history. Use ddp.",
    )


@contextmanager
def as_trainer_error() -> Iterator[None]:
    try:
        yield
    except (ArgumentError, MisconfigurationException, ValueError, TypeError) as error:
        raise FewdistillError(f"The trainer's settings cannot be used: {error}") from error


def is_distributed(trainer: Settings) -> bool:
    return str(trainer.get("devices", 1)) != "1" or trainer.get("num_nodes", 1) != 1 or "strategy" in trainer


def cluster_environment(distributed: bool) -> list[ClusterEnvironment]:
    """Under SLURM, Lightning would resume other jobs' checkpoints and wait for tasks that never started."""
    if not SLURMEnvironment.detect():
        return []
    launched_by_srun = distributed and int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1
    return [SLURMEnvironment(auto_requeue=False) if launched_by_srun else LightningEnvironment()]
