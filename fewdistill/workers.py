"""Teachers side by side, each worker a process with its own share of the cores or its own GPU."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

import torch

from fewdistill.cli import exit_status
from fewdistill.hardware import uses_cuda
from fewdistill.jobs import Job
from fewdistill.run_folder import Run
from fewdistill.stage_cli import StageCLI
from fewdistill_core.errors import require


def train_side_by_side(run: Run, teachers: Sequence[Job], workers: int) -> None:
    processes = []
    try:
        for number in range(workers):
            bags = [str(job.bag) for job in teachers[number::workers]]
            command = [sys.executable, "-m", __name__, str(run.folder), str(number), *bags]
            processes.append(
                subprocess.Popen(command, stdin=subprocess.PIPE, env=_environment(run, number, workers))
            )
        for process in processes:
            process.wait()
    finally:
        for process in processes:
            process.communicate()  # closing its input tells a worker to stop
    unfinished = [job.name for job in teachers if not run.is_done(job)]
    require(not unfinished, f"These teachers did not finish: {', '.join(unfinished)}.")


def child_environment() -> dict[str, str]:
    """A child imports what this process can, be it a checkout that is not installed or a user's own classes."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)}


def _environment(run: Run, number: int, workers: int) -> dict[str, str]:
    threads = str(max(1, torch.get_num_threads() // workers))
    environment = child_environment() | {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads}
    if uses_cuda(run.settings["trainer"]):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",") if visible else [str(gpu) for gpu in range(torch.cuda.device_count())]
        environment["CUDA_VISIBLE_DEVICES"] = gpus[number % len(gpus)]
    return environment


def _stop_with_parent() -> None:
    os.read(0, 1)  # returns when the parent closes the pipe, or dies
    os.kill(os.getpid(), signal.SIGTERM)


def _work(folder: str, line: str, *bags: str) -> None:
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    run = Run.resolve(Path(folder), {})
    for bag in bags:
        StageCLI(run, Job("teacher", int(bag)), line=int(line))


if __name__ == "__main__":
    sys.exit(exit_status(lambda: _work(*sys.argv[1:])))
