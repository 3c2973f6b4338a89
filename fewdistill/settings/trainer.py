"""The Trainer's settings: which a stage can honour, which shape its result, and this machine's defaults."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from jsonargparse import ArgumentError, ArgumentParser
from pytorch_lightning import Trainer
from pytorch_lightning.plugins.environments import ClusterEnvironment, LightningEnvironment, SLURMEnvironment
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from fewdistill.settings.overrides import Settings
from fewdistill_core.errors import FewdistillError, require
from lightning_modules.stage import DTYPES

SHAPING = ("precision", "gradient_clip_val", "gradient_clip_algorithm", "limit_train_batches")
_MOST_CPU_WORKERS = 8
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


@contextmanager
def as_trainer_error() -> Iterator[None]:
    try:
        yield
    except (ArgumentError, MisconfigurationException, ValueError, TypeError) as error:
        raise FewdistillError(f"The trainer's settings cannot be used: {error}") from error


def uses_cuda(trainer: Settings) -> bool:
    return trainer.get("accelerator", "auto") in ("auto", "gpu", "cuda") and torch.cuda.is_available()


def default_precision(cuda: bool) -> str:
    """Emulated bf16 is slower than float32, so it is used only where the hardware has it."""
    if cuda:
        return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return "bf16-mixed" if native else "32-true"


def precision_of(trainer: Settings) -> str:
    return str(trainer.get("precision") or default_precision(uses_cuda(trainer)))


def placement(trainer: Settings) -> tuple[torch.device, torch.dtype]:
    """For work outside a Trainer."""
    # Lightning also takes 16, bf16, 32 and 64.
    dtype = next((DTYPES[name] for name in DTYPES if name.startswith(precision_of(trainer))), torch.float32)
    return torch.device("cuda" if uses_cuda(trainer) else "cpu"), dtype


def is_distributed(trainer: Settings) -> bool:
    return str(trainer.get("devices", 1)) != "1" or trainer.get("num_nodes", 1) != 1 or "strategy" in trainer


def cluster_environment(distributed: bool) -> list[ClusterEnvironment]:
    """Under SLURM, Lightning would resume other jobs' checkpoints and wait for tasks that never started."""
    if not SLURMEnvironment.detect():
        return []
    launched_by_srun = distributed and int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1
    return [SLURMEnvironment(auto_requeue=False) if launched_by_srun else LightningEnvironment()]


def default_workers(trainer: Settings) -> int:
    if uses_cuda(trainer):
        return torch.cuda.device_count()
    return min(torch.get_num_threads(), _MOST_CPU_WORKERS)
