"""The Trainer's defaults for the machine at hand."""

import os

import torch
from pytorch_lightning.plugins.environments import ClusterEnvironment, LightningEnvironment, SLURMEnvironment

from fewdistill.overrides import Settings

_MOST_CPU_WORKERS = 8


def uses_cuda(trainer: Settings) -> bool:
    return trainer.get("accelerator", "auto") in ("auto", "gpu", "cuda") and torch.cuda.is_available()


def default_precision(cuda: bool) -> str:
    """Emulated bf16 is slower than float32, so it is used only where the hardware has it."""
    if cuda:
        return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return "bf16-mixed" if native else "32-true"


def is_distributed(trainer: Settings) -> bool:
    return str(trainer.get("devices", 1)) != "1" or trainer.get("num_nodes", 1) != 1 or "strategy" in trainer


def cluster_environment(distributed: bool) -> list[ClusterEnvironment]:
    """Under SLURM, Lightning would resume other jobs' checkpoints, and wait for tasks that srun never started."""
    if not SLURMEnvironment.detect():
        return []
    launched_by_srun = distributed and int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1
    return [SLURMEnvironment(auto_requeue=False) if launched_by_srun else LightningEnvironment()]


def default_workers(trainer: Settings) -> int:
    if uses_cuda(trainer):
        return torch.cuda.device_count()
    return min(torch.get_num_threads(), _MOST_CPU_WORKERS)
