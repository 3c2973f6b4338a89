"""The same student and images with no source to learn from: what a run has to beat."""

import inspect

from datamodules import ImageDataModule
from fewdistill.runs.folder import Run
from fewdistill.runs.foreign_files import refuse_foreign_files
from fewdistill.runs.jobs import BASELINE, STUDENT
from fewdistill.settings.overrides import CONFIG, Settings, merged
from fewdistill.settings.resolve import stored_settings
from lightning_modules import MetaDistiller

_LEAST_STEPS, _VIEWS = 60, 4
MAPS_ONLY: Settings = {
    "soft_labels": 0,
    "embedding": 0,
    "remixes": 0,
    "external_once": False,
    "weigh_sources": False,
    "weigh_images": False,
    "start_from_teachers": False,
}
LABELS_ALONE: Settings = MAPS_ONLY | {"beta": 0, "external": None}


def on_labels_alone(student: Settings) -> Settings:
    """What to change in its settings. Only a student that starts from its probe could self-train."""
    return LABELS_ALONE | ({"self_train": False} if student["start_from_probe"] else {})


def baseline_of(run: Run) -> Run:
    changes = {
        "baseline": False,
        "report": False,
        "plan": {"candidates": None},
        "teachers": 0,
        "correct_labels": False,
        "reuse": ".." if (run.folder / CONFIG).is_file() else None,  # for the decoded images
        "wandb": {"project": None},
    }
    # A subclass's own losses and settings are no part of it.
    usual = inspect.signature(MetaDistiller).parameters
    student = {key: value for key, value in run.settings["meta_distiller"].items() if key in usual}
    alone = student | on_labels_alone(student) | _schedule(run.student)
    return Run(
        merged(run.settings, changes) | {"meta_distiller": alone}, run.folder / BASELINE.name, run.decoded
    )


def check_baseline(run: Run, data: ImageDataModule) -> None:
    """Refuse whatever lies in its folder and is not this run's baseline."""
    if run.general.baseline:
        baseline = baseline_of(run)
        refuse_foreign_files(baseline.folder)
        stored_settings(baseline.folder)  # refuses a config that is not a run's
        baseline.check(STUDENT, data)


def _schedule(student: MetaDistiller) -> Settings:
    """From its probe and on labels alone, a student does best with gentler, shorter training on more views."""
    if not student.start_from_probe:
        return {}
    # The shares of the steps and of the rate did best on tuning images, as the student's settings did.
    steps = student.steps and min(student.steps, max(_LEAST_STEPS, student.steps // 4))
    return {
        "lr": float(f"{student.lr / 3:.1g}"),
        "steps": steps,
        "views": student.views and _VIEWS,
    }


def baseline_name(run: Run) -> str:
    return "fine-tuning" if run.student.pretrained else "labels alone"
