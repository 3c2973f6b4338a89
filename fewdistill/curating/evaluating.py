"""Scoring a stored student on new labelled images."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from datamodules import Entry, kinship
from datamodules.corrections import respelt
from datamodules.splits import Split
from fewdistill.curating.images import LEARNT_FROM, decoded, labelled_for, seen_by
from fewdistill.reporting import tables
from fewdistill.settings.devices import placement_named
from fewdistill_core.answers import Answers
from fewdistill_core.artifacts import student_artifact
from fewdistill_core.deploy.student import Student
from fewdistill_core.errors import bullets, require
from fewdistill_core.scores import gain_in_points
from fewdistill_core.spreadsheet import as_table
from fewdistill_core.tasks import label_figures, task_named

log = logging.getLogger("fewdistill")

_MISTAKES = 10


@dataclass(frozen=True)
class Evaluation:
    """`metrics` is what `fewdistill evaluate --json` prints."""

    metrics: dict[str, Any]

    @property
    def accuracy(self) -> float:
        return self.metrics["accuracy"]

    def __str__(self) -> str:
        figures, (low, high) = self.metrics, self.metrics["interval"]
        task_lines = task_named(figures["task"]).in_words(figures, f"{figures['images']:,} images")
        accuracy = (
            f"{figures['accuracy']:.1%} of {figures['images']:,} images are right "
            f"(95% interval {low:.1%} to {high:.1%}); balanced, {figures['balanced_accuracy']:.1%}."
        )
        lines = [*(task_lines or [accuracy]), *figures["caveats"]]
        if figures["copies"]:
            lines.append(
                f"{len(figures['copies']):,} of them are copies of others, and each set shares one vote."
            )
        if not task_lines:
            lines.append(f"Confidence is off by {100 * figures['calibration_error']:.1f} points on average.")
        lines += [*self._comparison(), *self._left_out()]
        if figures["unfamiliar"]:
            lines.append(f"{figures['unfamiliar']} of the scored images are unlike the training images.")
        if task_lines:
            rows = [[*row] for row in figures.get("worst_mistakes") or figures.get("by_label") or ()]
            headings = (
                ["image", "label", "is", "probability"] if "labels" in figures else ["label", "images", "right"]
            )
            return "\n".join(lines + ["", as_table(headings, rows)] * bool(rows))
        by_headings = {
            ("class", "images", "recall", "precision"): [
                [row["name"], row["images"], row["recall"], row["precision"]] for row in figures["classes"]
            ],
            ("true class", "taken for", "images"): [[*pair, f"{n:g}"] for *pair, n in figures["confusions"]],
            ("confidence from", "answered", "right"): [
                [f"{row['threshold']:g}", row["answered"], row["accuracy"]] for row in figures["thresholds"]
            ],
        }
        return "\n\n".join(["\n".join(lines), *(as_table(*table) for table in by_headings.items() if table[1])])

    def _comparison(self) -> list[str]:
        if not (other := self.metrics["against"]):
            return []
        if "labels" in other:
            return [
                f"On the {other['labels']} labels that both know, its mean average precision is "
                f"{other['own']:.1%} "
                f"and that of {other['model']} is {other['theirs']:.1%}: "
                f"{gain_in_points(other['gain'], *other['gain_interval'])}."
            ]
        return [
            f"On the {other['images']:,} images of classes that both know, it gets "
            f"{other['own_accuracy']:.1%} and {other['model']} gets {other['accuracy']:.1%}: "
            f"{gain_in_points(other['gain'], *other['gain_interval'])}."
        ]

    def _left_out(self) -> list[str]:
        figures, who = self.metrics, "one of the models" if self.metrics["against"] else "the model"
        kinds = {
            "of classes that the model lacks": [f"{n}: {k}" for n, k in figures["missing_classes"].items()],
            f"that {who} learnt from, and their copies": figures["trained_on"],
            "that cannot be read": figures["unreadable"],
        }
        counts = [sum(figures["missing_classes"].values()), *map(len, list(kinds.values())[1:])]
        return [
            f"Images {why} are left out ({count}):{bullets(names, 10 if number == 0 else 5)}"
            for number, (count, (why, names)) in enumerate(zip(counts, kinds.items(), strict=True))
            if count
        ]


def evaluate(
    model: str | os.PathLike[str],
    data: str | os.PathLike[str],
    *,
    against: str | os.PathLike[str] | None = None,
    label_column: str | None = None,
    group_column: str | None = "auto",
    device: str = "auto",
) -> Evaluation:
    """Score a run's or a student's folder on the labelled images of a folder or a manifest.

    Images that either model learnt from are left out, and so are classes that `model` lacks.
    """
    artifacts = [student_artifact(folder) for folder in (model, against) if folder is not None]
    notes, placed = list[str](), placement_named(device)[0]
    (student := Student(artifacts[0]).to(placed)).require_labels("evaluate")
    classes = student.classes
    columns: dict[str, Any] = {"label_column": label_column, "group_column": group_column}
    listed = labelled_for(student, os.fspath(data), notes, **columns)
    if guesses := sum(entry.is_guess for entry in listed):
        notes.append(f"{guesses} labels are accepted guesses, which score no model, and are left out.")
    store = decoded([entry for entry in listed if not entry.is_guess])
    is_learnt = np.zeros(len(store.images), bool)
    caveats = []
    for artifact in artifacts:
        is_learnt |= (seen := seen_by(artifact)).has_met(store.pictures(), LEARNT_FROM)
        if not seen.knows_copies_in(LEARNT_FROM):
            missed = "altered copies of them" if seen.digests else "them"
            caveats.append(
                f"{artifact.folder} is from an earlier release and its training images are not all at hand, "
                f"so it cannot recognise {missed}. If any are here, the figures flatter it."
            )
    for note in notes:
        log.warning(note)
    task = student.task
    missing = Counter(
        i.entry.label for i in store.images if task.class_among(i.entry.label, classes) not in classes
    )
    of_its_classes = [image for image in store.images if image.entry.label not in missing]
    new = [image for image in of_its_classes if not is_learnt[image.row]]
    require(
        new,
        f"Nothing in {data} is left to score: {is_learnt.sum()} images were trained on, "
        f"{len(store.unreadable)} cannot be read, and {missing.total()} are of other classes than "
        f"{', '.join(classes[:10])}{' and more' * (len(classes) > 10)}. "
        "Give new images, in a folder per class or a manifest.",
    )
    scored, entries = (
        Split.of(new, classes, kinship.copy_sets(store, new), task),
        [image.entry for image in new],
    )
    logits, familiar = _answered(student, entries)
    answers, other = task.as_shipped(scored.answers(logits), student.manifest), None
    if against is not None:
        rival = Student(artifacts[1]).to(placed)
        require(
            bool(rival.thresholds) == bool(student.thresholds),
            f"Only one of {model} and {against} gives several labels, so the two cannot be compared.",
        )
        compared = (
            _against_labels(rival, classes, entries, answers)
            if student.thresholds
            else _against(rival, entries, answers)
        )
        require(compared, f"{against} knows none of these images' classes, so the two cannot be compared.")
        other = {"model": os.fspath(against)} | compared
    by_task = (
        {"worst_mistakes": _worst_mistakes(answers, student, entries)}
        if student.thresholds
        else _by_class(answers, classes, entries)
    )
    return Evaluation(
        {
            "accuracy": answers.accuracy.value,
            "interval": answers.accuracy[1:],
            "balanced_accuracy": answers.balanced.value,
        }
        | by_task
        | task.figures(answers, student.manifest)
        | {
            "task": student.manifest["task"],
            "images": len(answers),
            "caveats": caveats,
            "unfamiliar": int((~familiar).sum()) if student.familiarity else None,
            "missing_classes": dict(missing),
            "trained_on": [image.entry.name for image in of_its_classes if is_learnt[image.row]],
            "copies": [entry.name for entry in np.delete(np.array(entries), scored.counted)],
            "unreadable": [cause for _, cause in store.unreadable],
            "against": other,
        }
    )


def _answered(student: Student, entries: Sequence[Entry]) -> tuple[Tensor, np.ndarray]:
    """Calibrated logits, and which images are familiar."""
    given = [
        (answer.probabilities, answer.familiar) for _, answer in student.answered(e.source for e in entries)
    ]
    outputs, familiar = map(np.array, zip(*given, strict=True))
    probabilities = torch.tensor(outputs).double()
    return (
        probabilities.logit(1e-12) if student.thresholds else probabilities.clamp(min=1e-37).log()
    ).float(), familiar


def _by_class(answers: Answers, classes: Sequence[str], entries: Sequence[Entry]) -> dict[str, Any]:
    labels = np.array([entry.label for entry in entries])
    parts = {str(label): answers[torch.tensor(labels == label)] for label in np.unique(labels)}
    return {
        "calibration_error": tables.calibration(answers)[1],
        "classes": tables.per_class(answers.confusion, classes),
        "confusions": tables.commonest_confusions(answers.confusion, classes),
        "thresholds": tables.thresholds(answers),
        "by_label": [(label, len(part), part.accuracy.value) for label, part in parts.items()],
    }


def _worst_mistakes(
    answers: Answers, student: Student, entries: Sequence[Entry]
) -> list[tuple[str, str, str, float]]:
    rows, labels = label_figures.worst_cells(answers, student.manifest["thresholds"], _MISTAKES)
    return [
        (
            entries[row].name,
            student.classes[at],
            "present" if answers.targets[row, at] else "absent",
            answers.logits[row, at].sigmoid().item(),
        )
        for row, at in zip(rows, labels, strict=True)
    ]


def _against(other: Student, entries: Sequence[Entry], answers: Answers) -> dict[str, Any]:
    entries, task, classes = respelt(entries, other.classes), other.task, other.classes
    if not (
        shared := [at for at, entry in enumerate(entries) if task.class_among(entry.label, classes) in classes]
    ):
        return {}
    predictions, ours = other.predict(entries[at].source for at in shared), answers[torch.tensor(shared)]
    theirs = [
        task.agrees(answer.label, entries[at].label, classes)
        for answer, at in zip(predictions, shared, strict=True)
    ]
    return {"own_accuracy": ours.accuracy.value} | ours.against(torch.tensor(theirs), "accuracy")


def _against_labels(
    other: Student, names: Sequence[str], entries: Sequence[Entry], answers: Answers
) -> dict[str, Any]:
    shared = [at for at, name in enumerate(names) if name in other.classes]
    ours = replace(answers, logits=answers.logits[:, shared], targets=answers.targets[:, shared])
    return label_figures.compared(
        ours, _answered(other, entries)[0][:, [other.classes.index(names[at]) for at in shared]]
    )
