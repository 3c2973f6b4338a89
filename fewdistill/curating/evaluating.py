"""Scoring a stored student on new labelled images."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from datamodules import Entry, kinship
from datamodules.corrections import respelt
from datamodules.splits import Split
from fewdistill.curating.images import LEARNT_FROM, decoded, labelled_entries, seen_by
from fewdistill.reporting import tables
from fewdistill_core.answers import Answers
from fewdistill_core.artifacts import student_artifact
from fewdistill_core.deploy.student import Student
from fewdistill_core.errors import bullets, require
from fewdistill_core.scores import gain_in_points
from fewdistill_core.spreadsheet import as_table
from fewdistill_core.tasks import task_named

log = logging.getLogger("fewdistill")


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
            return "\n".join([*lines, "", as_table(["label", "images", "right"], figures["labels"])])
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
) -> Evaluation:
    """Score a run's or a student's folder on the labelled images of a folder or a manifest.

    Images that either model learnt from are left out, and so are classes that `model` lacks.
    """
    artifacts = [student_artifact(folder) for folder in (model, against) if folder is not None]
    notes = list[str]()
    (student := Student(artifacts[0])).require_classes("evaluate")
    classes = student.classes
    listed = labelled_entries(os.fspath(data), notes, label_column=label_column, group_column=group_column)
    if guesses := sum(entry.is_guess for entry in listed):
        notes.append(f"{guesses} labels are accepted guesses, which score no model, and are left out.")
    store = decoded(respelt([entry for entry in listed if not entry.is_guess], classes))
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
    given = [
        (answer.probabilities, answer.familiar) for _, answer in student.answered(e.source for e in entries)
    ]
    probabilities, familiar = map(np.array, zip(*given, strict=True))
    answers = scored.answers(torch.tensor(probabilities).clamp(min=1e-37).log())
    other = (
        _against(Student(artifacts[1]), os.fspath(against), entries, answers) if against is not None else None
    )
    return Evaluation(
        _scores(answers, classes)
        | task.figures(answers)
        | {
            "task": student.manifest["task"],
            "labels": _by_label(answers, entries),
            "caveats": caveats,
            "unfamiliar": int((~familiar).sum()) if student.familiarity else None,
            "missing_classes": dict(missing),
            "trained_on": [image.entry.name for image in of_its_classes if is_learnt[image.row]],
            "copies": [entry.name for entry in np.delete(np.array(entries), scored.counted)],
            "unreadable": [cause for _, cause in store.unreadable],
            "against": other,
        }
    )


def _by_label(answers: Answers, entries: Sequence[Entry]) -> list[tuple[str, int, float]]:
    """Each label as it was given, with its images and the share of them that are right."""
    labels = np.array([entry.label for entry in entries])
    parts = {str(label): answers[torch.tensor(labels == label)] for label in np.unique(labels)}
    return [(label, len(part), part.accuracy.value) for label, part in parts.items()]


def _scores(answers: Answers, classes: Sequence[str]) -> dict[str, Any]:
    return {
        "accuracy": answers.accuracy.value,
        "interval": answers.accuracy[1:],
        "balanced_accuracy": answers.balanced.value,
        "images": len(answers),
        "calibration_error": tables.calibration(answers)[1],
        "classes": tables.per_class(answers.confusion, classes),
        "confusions": tables.commonest_confusions(answers.confusion, classes),
        "thresholds": tables.thresholds(answers),
    }


def _against(other: Student, name: str, entries: Sequence[Entry], answers: Answers) -> dict[str, Any]:
    entries = respelt(entries, other.classes)
    shared = [
        at
        for at, entry in enumerate(entries)
        if other.task.class_among(entry.label, other.classes) in other.classes
    ]
    require(shared, f"{name} knows none of these images' classes, so the two cannot be compared.")
    predictions, ours = other.predict(entries[at].source for at in shared), answers[torch.tensor(shared)]
    theirs = torch.tensor(
        [
            other.task.agrees(prediction.label, entries[at].label, other.classes)
            for prediction, at in zip(predictions, shared, strict=True)
        ]
    )
    return {"model": name, "own_accuracy": ours.accuracy.value} | ours.against(theirs, "accuracy")
