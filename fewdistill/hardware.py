"""The Trainer's defaults for the machine at hand."""

import ctypes
import gc
import os
import platform

import torch
from pytorch_lightning.plugins.environments import ClusterEnvironment, LightningEnvironment, SLURMEnvironment

from fewdistill.overrides import Settings

_MOST_CPU_WORKERS = 8
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """glibc hands large tensors back to the system, and every step would then fault their pages in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**30)


def release_memory() -> None:
    """A finished stage and its Trainer refer to each other, so its networks linger until a collection."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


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
    """Under SLURM, Lightning would resume other jobs' checkpoints and wait for tasks that never started."""
    if not SLURMEnvironment.detect():
        return []
    launched_by_srun = distributed and int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1
    return [SLURMEnvironment(auto_requeue=False) if launched_by_srun else LightningEnvironment()]


def default_workers(trainer: Settings) -> int:
    if uses_cuda(trainer):
        return torch.cuda.device_count()
    return min(torch.get_num_threads(), _MOST_CPU_WORKERS)
