"""Teachers side by side, each worker a process with its own share of the cores or its own GPU."""

import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from fewdistill.exits import exit_status
from fewdistill.runs.folder import Run
from fewdistill.runs.jobs import Job
from fewdistill.settings.trainer import uses_cuda
from fewdistill.training.stage_cli import StageCLI
from fewdistill_core.errors import require


def train_side_by_side(run: Run, teachers: Sequence[Job], workers: int) -> None:
    threads = max(1, torch.get_num_threads() // workers)
    start = _forked if _can_fork(run, threads) else _started_afresh
    with ExitStack() as stack:
        waits = []
        for number in range(workers):
            arguments = [str(run.folder), str(number), *(str(job.bag) for job in teachers[number::workers])]
            waits.append(stack.enter_context(start(arguments, _environment(run, number, threads))))
        for wait in waits:
            wait()
    unfinished = [job.name for job in teachers if not run.is_done(job)]
    require(not unfinished, f"These teachers did not finish: {', '.join(unfinished)}.")


def _can_fork(run: Run, threads: int) -> bool:
    """A fork spares the imports, but CUDA, W&B's connection and OpenMP's threads do not survive one."""
    is_plain = not (torch.cuda.is_available() or run.settings["wandb"]["project"])
    return (
        sys.platform == "linux" and threads == 1 and is_plain and not multiprocessing.current_process().daemon
    )


@contextmanager
def _forked(arguments: Sequence[str], _environment: dict[str, str]) -> Iterator[Callable[[], object]]:
    def work() -> None:
        torch.set_num_threads(1)
        logging.getLogger("fewdistill").handlers.clear()  # or each note would print twice
        parent = multiprocessing.parent_process()
        assert parent
        _work(parent.join, *arguments)

    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    try:
        yield process.join
    finally:
        process.terminate()
        process.join()


@contextmanager
def _started_afresh(arguments: Sequence[str], environment: dict[str, str]) -> Iterator[Callable[[], object]]:
    process = subprocess.Popen(
        [sys.executable, "-m", __name__, *arguments], stdin=subprocess.PIPE, env=environment
    )
    try:
        yield process.wait
    finally:
        process.communicate()  # closing its input tells it to stop


def child_environment() -> dict[str, str]:
    """A child imports what this process can, be it a checkout that is not installed or a user's own classes."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)}


def _environment(run: Run, number: int, threads: int) -> dict[str, str]:
    environment = child_environment() | dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(threads))
    if uses_cuda(run.settings["trainer"]):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",") if visible else [str(gpu) for gpu in range(torch.cuda.device_count())]
        environment["CUDA_VISIBLE_DEVICES"] = gpus[number % len(gpus)]
    return environment


def _work(wait_for_parents_end: Callable[[], object], folder: str, line: str, *bags: str) -> None:
    def stop_with_parent() -> None:
        wait_for_parents_end()
        os.kill(os.getpid(), signal.SIGTERM)

    def train() -> None:
        run = Run.resolve(Path(folder), {})
        for bag in bags:
            StageCLI(run, Job("teacher", int(bag)), line=int(line))

    threading.Thread(target=stop_with_parent, daemon=True).start()
    sys.exit(exit_status(train))


if __name__ == "__main__":
    _work(lambda: os.read(0, 1), *sys.argv[1:])
