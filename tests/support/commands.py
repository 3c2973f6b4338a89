"""Driving the real command line at a scale that takes seconds."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
VERSION_ONE = REPOSITORY / "tests" / "stored" / "version_1"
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
