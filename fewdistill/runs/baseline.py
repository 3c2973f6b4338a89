"""The same student and images with no source to learn from: what a run has to beat."""

import inspect

from fewdistill.runs.folder import Run
from fewdistill.settings.overrides import CONFIG, Settings, merged
from lightning_modules import MetaDistiller

BASELINE = "baseline"
_LEAST_STEPS, _VIEWS = 60, 4
MAPS_ONLY: Settings = {
    "soft_labels": 0,
    "embedding": 0,
    "remixes": 0,
    "external_once": False,
    "weigh_sources": False,
    "start_from_teachers": False,
}
LABELS_ALONE: Settings = MAPS_ONLY | {"beta": 0, "external": None}


def baseline_of(run: Run) -> Run:
    changes = {
        "baseline": False,
        "report": False,
        "choice": None,
        "teachers": 0,
        "reuse": ".." if (run.folder / CONFIG).is_file() else None,  # for the decoded images
        "wandb": {"project": None},
    }
    # A subclass's own losses and settings are no part of it.
    usual = inspect.signature(MetaDistiller).parameters
    student = {key: value for key, value in run.settings["meta_distiller"].items() if key in usual}
    return Run(
        run.folder / BASELINE,
        merged(run.settings, changes) | {"meta_distiller": student | LABELS_ALONE | _schedule(student)},
        run.decoded,
    )


def _schedule(student: Settings) -> Settings:
    """From its probe and on labels alone, a student does best with gentler, shorter training on more views."""
    if not student["start_from_probe"]:
        return {}
    steps = student["steps"] and min(student["steps"], max(_LEAST_STEPS, student["steps"] // 4))
    return {"lr": float(f"{student['lr'] / 3:.1g}"), "steps": steps, "views": student["views"] and _VIEWS}


def baseline_name(run: Run) -> str:
    return "fine-tuning" if run.settings["meta_distiller"]["pretrained"] else "labels alone"
