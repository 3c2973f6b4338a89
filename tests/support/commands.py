"""Driving the real command line at a scale that takes seconds."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from fewdistill_core.losses import LabelLoss
from lightning_modules import MetaDistiller

REPOSITORY = Path(__file__).parents[2]
VERSION_ONE = REPOSITORY / "tests" / "stored" / "version_1"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(REPOSITORY / "tests")}
TINY_NETWORK = "{width: 4}"
TINY = [
    *("--recipe", "quick", "--teachers", "2", "--image_size", "16", "--data.batch_size", "8"),
    *("--report", "false", "--onnx", "false"),
    *("--teacher.steps", "6", "--teacher.backbone_args", TINY_NETWORK, "--merger.steps", "3"),
    *("--meta_distiller.steps", "12", "--meta_distiller.backbone_args", TINY_NETWORK),
]


def start(*arguments, environment=None, **options):
    command = [sys.executable, REPOSITORY / "train.py", *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
    return subprocess.Popen(command, env=os.environ | (environment or {}), **options)


def finish(process, status=0):
    output = process.communicate(timeout=300)[0]
    assert process.returncode == status, output
    return output


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def weights(run, stage="student"):
    return (run / stage / "weights.safetensors").read_bytes()


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and not path.name.endswith(".lock"))
    return {path.relative_to(folder): path.read_bytes() for path in files}


def before_each_step(monkeypatch, watch):
    """`watch` gets the student's module and the batch."""
    step = MetaDistiller.training_step

    def watched(student, batch, number):
        watch(student, batch)
        return step(student, batch, number)

    monkeypatch.setattr(MetaDistiller, "training_step", watched)


def lessons_of(monkeypatch):
    """A list that fills with what the student's losses are shown."""
    lessons, forward = [], LabelLoss.forward
    monkeypatch.setattr(
        LabelLoss, "forward", lambda loss, lesson: lessons.append(lesson) or forward(loss, lesson)
    )
    return lessons
