"""What a finished run achieved, as its `metrics.json`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from callbacks.analysis import read_analysis
from callbacks.history import HISTORY
from fewdistill.runs import succession
from fewdistill.runs.baseline import baseline_name, baseline_of
from fewdistill.runs.folder import Run
from fewdistill.runs.foreign_files import refuse_foreign_files
from fewdistill.runs.jobs import STUDENT, Job
from fewdistill.runs.options import options_of
from fewdistill.runs.summary import summary_of
from fewdistill_core.answers import Answers
from fewdistill_core.artifacts import CROSS_VALIDATED, PREDICTIONS, Artifact, judged_split
from fewdistill_core.bags import samme
from fewdistill_core.files import read_json, write_json
from fewdistill_core.scores import vote
from fewdistill_core.tasks.judging import TITLES, verdict_on
from fewdistill_core.tasks.task import calibrated
from fewdistill_core.verdict import Verdict

METRICS = "metrics.json"
SOURCE_TITLES = {"merged": "teachers", "external": "external network"}


@dataclass(frozen=True)
class Result:
    """What a finished run achieved. It prints as the summary, and `metrics` is its `metrics.json`."""

    folder: Path
    metrics: dict[str, Any]

    @property
    def accuracy(self) -> float | None:
        """The student's share of correct test images or, without any, its cross-validated accuracy, or None."""
        student = self.metrics["student"]
        return student.get("test_accuracy", student.get(f"{CROSS_VALIDATED}_accuracy"))

    @property
    def verdict(self) -> str:
        """usable, doubtful or guessing."""
        return self.metrics["verdict"]

    def __str__(self) -> str:
        return summary_of(self.metrics, self.folder)


def what_was_cross_validated(run: Run) -> str:
    stage = " before its last layers were trained" if run.is_tuned else ""
    words = (
        f"That describes the student{stage}, fitted again without each image's fold. The stored student has "
        "learnt from every training label."
    )
    if (tried := len(run.plan.candidates or ())) > 1:
        words += f" These labels also helped to choose its network from {tried}."
    return words


def calibrated_answers(student: Artifact, split: str) -> Answers:
    stored = Answers.stored(student.tensors(PREDICTIONS), split)
    return replace(stored, logits=calibrated(stored.logits, student.manifest))


def verdict_of(student: Artifact) -> Verdict:
    """One from before format version 3 is judged by its stored answers alone."""
    return Verdict.stored(student.manifest) or verdict_on(
        student.tensors(PREDICTIONS), student.manifest["classes"]
    )


def conclude(run: Run) -> Result:
    artifact = run.artifact(STUDENT)
    student, saved = artifact.manifest, artifact.tensors(PREDICTIONS)
    scored = [split for split, count in student["images"].items() if count and split != "train"]
    metrics: dict[str, Any] = {
        **verdict_of(artifact).entries(),
        "intervals": {split: list(Answers.stored(saved, split).accuracy[1:]) for split in scored},
        "images": student["images"],
        "student": student["metrics"],
        **teacher_metrics(run),
        "sources": student["sources"],
        "corrections": student.get("corrections"),
        "baseline": baseline_metrics(run),
        "seconds": seconds_of(run, run.jobs_with_baseline),
    }
    metrics |= {
        key: value for key, value in student.items() if key in ("task", "threshold", "sites", "new_sites")
    }
    by_split = {
        split: run.data.task.figures(calibrated_answers(artifact, split), student)
        for split in TITLES
        if split in scored
    }
    metrics |= {"figures": by_split} if any(by_split.values()) else {}
    metrics["suspects"] = read_analysis(run.folder).get("suspects", [])
    if CROSS_VALIDATED in student["images"]:
        metrics |= {"cross_validation": what_was_cross_validated(run), "fine_tuned": run.is_tuned}
    if run.earlier:
        metrics["earlier"] = succession.old_against_new(run, run.load_data())
    refuse_foreign_files(run.folder, METRICS)
    split = judged_split(student)
    metrics["options"] = options_of(run, split, metrics["baseline"])
    write_json(run.folder / METRICS, metrics)
    return Result(run.folder, metrics)


def finished_baseline(run: Run) -> Artifact | None:
    if not run.general.baseline:  # settling its learning rate would load a network
        return None
    baseline = baseline_of(run)
    if not baseline.is_done(STUDENT) or baseline.has_changed(STUDENT):
        return None
    theirs, student = baseline.artifact(STUDENT), run.artifact(STUDENT)
    return theirs if theirs.manifest["data_fingerprint"] == student.manifest["data_fingerprint"] else None


def baseline_metrics(run: Run) -> dict[str, Any] | None:
    if not (baseline := finished_baseline(run)):
        return None
    metrics = {"name": baseline_name(run), "verdict": verdict_of(baseline).word, **baseline.manifest["metrics"]}
    if split := judged_split(baseline.manifest):
        ours, theirs = (
            Answers.stored(model.tensors(PREDICTIONS), split) for model in (run.artifact(STUDENT), baseline)
        )
        metrics |= ours.against(theirs.hits, f"{split}_accuracy")
    return metrics


def seconds_of(run: Run, jobs: list[Job]) -> dict[str, float]:
    histories = {job.name: run.home(job) / HISTORY for job in jobs}
    return {name: read_json(file)["seconds"] for name, file in histories.items() if file.is_file()}


def teacher_metrics(run: Run) -> dict[str, Any]:
    """Those of the paper's teachers. The default recipe's probes are among its `options`."""
    teachers = [
        run.artifact(job) for job in run.jobs if job.section == "teacher" and run.general.algorithm == "paper"
    ]
    voted: dict[str, float] = {}
    for split in ("val", "test") if teachers and run.data.task.has_classes else ():
        first = Answers.stored(teachers[0].tensors(PREDICTIONS), split)
        voted |= replace(first, hits=voted_logits(run, split).argmax(1) == first.labels).metrics(split)
    return {"teachers": [teacher.manifest["metrics"] for teacher in teachers], "vote": voted}


def boosting(teachers: Sequence[Artifact]) -> tuple[np.ndarray, list[float]]:
    """SAMME's image weights after these teachers, and the weights of their votes."""
    saved = [teacher.tensors(PREDICTIONS) for teacher in teachers]
    predictions = [tensors["train_logits"].argmax(1).numpy() for tensors in saved]
    return samme(saved[0]["train_labels"].numpy(), predictions, len(teachers[0].manifest["classes"]))


def voted_logits(run: Run, split: str) -> Tensor:
    teachers = [run.artifact(job) for job in run.teachers]
    vote_weights = boosting(teachers)[1] if run.graph.is_boosted else None
    return vote([teacher.tensors(PREDICTIONS)[f"{split}_logits"] for teacher in teachers], vote_weights)
