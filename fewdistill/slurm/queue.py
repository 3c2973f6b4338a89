"""What has been submitted for a run, and what SLURM says of it."""

import os
import subprocess
from collections.abc import Iterable
from pathlib import Path

from fewdistill_core.errors import FewdistillError, require
from fewdistill_core.files import read_json

FOLDER = "slurm"
_RECORD = "jobs.json"


def record_file(run: Path) -> Path:
    return run / FOLDER / _RECORD


def submitted(run: Path) -> dict[str, dict[str, str]]:
    """For each job's name, the `id` and the `log` of its latest submission."""
    return read_json(record_file(run)) if record_file(run).is_file() else {}


def queue_states(ids: Iterable[str]) -> dict[str, str]:
    """The state of those of `ids` that are still in the queue."""
    arrays = sorted({job_id.partition("_")[0] for job_id in ids})
    if not arrays:
        return {}
    options = "--noheader", "--array", "--format=%i %T", f"--jobs={','.join(arrays)}"
    listing = call("squeue", *options, tolerate="Invalid job id")
    return dict(line.split() for line in listing.splitlines())


def call(*command: str, script: str = "", tolerate: str | None = None) -> str:
    # Users export these to filter their own listings, and they would hide or add jobs here.
    plain = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        done = subprocess.run(command, input=script, env=plain, capture_output=True, text=True, check=False)
    except FileNotFoundError as error:
        raise FewdistillError(
            f"{command[0]} is not on the PATH. Run this on a login node of the cluster."
        ) from error
    require(
        done.returncode == 0 or (tolerate and tolerate in done.stderr), f"SLURM refused: {done.stderr.strip()}"
    )
    return done.stdout.strip()
