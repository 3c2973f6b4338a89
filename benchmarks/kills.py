"""Stop a small run at seeded random points, repeat its command, and compare with an undisturbed student.

The runs are forked from this process, which spares each the time of importing PyTorch.
"""

import gc
import os
import random
import signal
import sys
import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path
from typing import Any

import sklearn.datasets  # noqa: F401
import torch

import fewdistill.training.pipeline  # noqa: F401
from fewdistill.cli import main as fewdistill_main

STAGES = ("teachers/00", "teachers/01", "merger", "student")
SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
# With dropout, validation, recorded views and an external network, every kind of state has to survive.
FLAGS = [
    *("--classes", "3", "--per_class", "25", "--image_size", "16", "--teachers", "2", "--report", "false"),
    *("--data.batch_size", "8", "--data.val_share", "0.2", "--checkpoint_seconds", "0.05"),
    *("--teacher.steps", "20", "--merger.steps", "20", "--meta_distiller.steps", "40"),
    *("--student", "test_resnet", "--meta_distiller.backbone_args", "{drop_rate: 0.2}"),
    *("--external", "small_resnet", "--meta_distiller.external_pretrained", "false"),
    *("--meta_distiller.views", "2", "--meta_distiller.meta_every", "3"),
    *("--onnx", "false"),
    *("--trainer.accelerator", "cpu"),  # a GPU's sums come in no fixed order
]
Hook = Callable[[str, tuple[Any, ...]], None]


def run(out: Path, hook: Hook | None = None) -> int:
    sys.stdout.flush()
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    log = os.open(out.with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
    if hook:
        sys.addaudithook(hook)
    os._exit(fewdistill_main(["run", "--out", str(out), *FLAGS]))


def on_publishing(suffix: str, action: Callable[[], object]) -> Hook:
    """Act, once, between writing a file and renaming it into place."""
    actions = [action]

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "os.rename" and str(arguments[1]).endswith(suffix) and actions:
            actions.pop()()

    return hook


def killer(suffix: str, delay: float, stop: signal.Signals) -> Hook:
    def arm() -> None:
        victim = os.getpid()
        if not delay:
            os.kill(victim, stop)
        elif not os.fork():
            time.sleep(delay)
            if os.getppid() == victim:
                os.kill(victim, stop)
            os._exit(0)

    return on_publishing(suffix, arm)


def seconds_of(stage: Path) -> float:
    return (stage / "manifest.json").stat().st_mtime - (stage / "logs").stat().st_mtime


def main() -> int:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=24)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    gc.freeze()  # as the command does after its imports
    draw, failures, kills = random.Random(options.seed), 0, 0
    with tempfile.TemporaryDirectory() as scratch:
        undisturbed = Path(scratch) / "undisturbed"
        if run(undisturbed):
            sys.exit(undisturbed.with_suffix(".log").read_text())
        expected = (undisturbed / "student" / "weights.safetensors").read_bytes()
        while kills < options.kills:
            out, stage = Path(tempfile.mkdtemp(dir=scratch)), STAGES[-1 - kills % len(STAGES)]
            stop = SIGNALS[kills % len(SIGNALS)]
            if kills % 5 in (1, 3):
                file, delay = draw.choice(["weights.safetensors", "manifest.json", "checkpoint.ckpt"]), 0.0
            else:
                file, delay = "started.json", draw.random() * seconds_of(undisturbed / stage)
            if (status := run(out, killer(f"{stage}/{file}", delay, stop))) == 0:
                continue  # it finished first
            kills += 1
            is_same = run(out) == 0 and (out / "student" / "weights.safetensors").read_bytes() == expected
            log = out.with_suffix(".log").read_text()
            when = f"{delay:.2f} s in" if delay else f"writing {file}"
            outcome = ("resumed, " if "Resuming" in log else "") + ("same" if is_same else f"DIFFERENT\n{log}")
            print(f"{stop.name:8}{stage:13}{when:29}exit {status:<5}{outcome}")
            failures += not is_same
    print(f"{kills - failures} of {kills} stopped runs gave the same student.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
