"""`fewdistill status`: each job's state, from the run's folder and, for submitted ones, the queue."""

import shutil
from pathlib import Path

from fewdistill.runs.folder import Run
from fewdistill.runs.jobs import CHECKPOINT, FAILURE, LOCK, STARTED, Job
from fewdistill.settings.overrides import CONFIG
from fewdistill.slurm.queue import queue_states, submitted
from fewdistill_core.errors import require
from fewdistill_core.files import is_claimed


def status_table(folder: Path) -> str:
    require((folder / CONFIG).is_file(), f"{folder} is not a run's folder: it has no {CONFIG}.")
    run, record = Run.stored(folder), submitted(folder)
    can_ask = bool(shutil.which("squeue"))
    states = queue_states(entry["id"] for entry in record.values()) if can_ask else {}
    rows = [("stage", "state", "job", "log")]
    found: dict[Job, str] = {}
    failures = []
    for job in run.jobs_with_baseline:
        own, entry = folder / job.folder, record.get(job.name, {})
        if run.is_done(job):
            state = "done"
        elif is_claimed(own / LOCK):
            state = "running"
        elif entry.get("id") in states:
            state = "queued" if states[entry["id"]] == "PENDING" else "running"
        elif (own / FAILURE).is_file():
            state = "failed"
            failures.append(f"{job.name}: {(own / FAILURE).read_text('utf-8').strip()}")
        elif any(found[earlier] in ("failed", "stopped", "blocked") for earlier in run.waits_for(job)):
            state = "blocked"
        elif entry:
            state = "failed" if can_ask else "submitted"
        else:
            state = "stopped" if (own / STARTED).is_file() or (own / CHECKPOINT).is_file() else "not started"
        found[job] = state
        log = folder / entry["log"] if entry else run.home(job) / "logs"
        rows.append((job.name, state, entry.get("id", "-"), str(log) if log.exists() else "-"))
    return "\n".join(
        [*(f"{name:<13}{state:<13}{job_id:<12}{log}" for name, state, job_id, log in rows), *failures]
    )
