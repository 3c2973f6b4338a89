"""A run against the one that it was made from, on images whose labels neither model had learnt."""

from pathlib import Path
from typing import Any

import torch

from datamodules import ImageDataModule
from fewdistill.runs.folder import Run
from fewdistill.runs.jobs import STUDENT
from fewdistill_core.artifacts import CROSS_VALIDATED, PREDICTIONS, Artifact, headline_split, student_artifact
from fewdistill_core.deploy.student import load_student
from fewdistill_core.scores import paired_gain
from fewdistill_core.seen_images import seen_images


def old_against_new(run: Run, data: ImageDataModule) -> dict[str, Any] | None:
    """Today's labels judge both. Images of a class that the old model lacks are scored apart."""
    folder, new = run.settings["data"].get("from_run"), run.artifact(STUDENT)
    if not folder or not (split := headline_split(new.manifest)):
        return None
    old, ours = student_artifact(Path(folder)), _held_out_answers(new, split)
    images = [
        own for own in data.splits["train" if split == CROSS_VALIDATED else split].images if own.digest in ours
    ]
    theirs, seen = _held_out_answers(old, CROSS_VALIDATED), seen_images(old) or {}
    trained = {*seen.get("train", ()), *seen.get("val", ())} - theirs.keys()
    shared = [own for own in images if own.entry.label in old.manifest["classes"] and own.digest not in trained]
    unseen = [own for own in shared if own.digest not in theirs]
    answers = load_student(folder).predict([own.entry.source for own in unseen])
    theirs |= {own.digest: answer.label for own, answer in zip(unseen, answers, strict=True)}
    of_new_classes = [own for own in images if own.entry.label not in old.manifest["classes"]]
    if not shared:
        return None
    new_hits, old_hits = (
        torch.tensor([own[i.digest] == i.entry.label for i in shared]) for own in (ours, theirs)
    )
    gain, low, high = paired_gain(new_hits, old_hits)
    return {
        "split": split,
        "images": len(shared),
        "old_accuracy": old_hits.float().mean().item(),
        "new_accuracy": new_hits.float().mean().item(),
        "gain": gain,
        "gain_interval": [low, high],
        "new_classes": sorted(set(new.manifest["classes"]) - set(old.manifest["classes"])),
        "images_of_new_classes": len(of_new_classes),
        "right_in_new_classes": sum(ours[own.digest] == own.entry.label for own in of_new_classes),
    }


def in_words(found: dict[str, Any]) -> str:
    low, high = (100 * own for own in found["gain_interval"])
    how = "cross-validated" if found["split"] == CROSS_VALIDATED else "held-out"
    words = (
        f"Old against new, on {found['images']:,} {how} images of the classes that both know: "
        f"{found['old_accuracy']:.1%} before and {found['new_accuracy']:.1%} now, "
        f"{100 * found['gain']:+.1f} points (95% interval {low:+.1f} to {high:+.1f})"
        f"{', which may be chance' * (low <= 0 <= high)}."
    )
    if found["new_classes"]:
        words += f" New classes: {', '.join(found['new_classes'])}."
    if count := found["images_of_new_classes"]:
        words += f" Of their {count} images, {found['right_in_new_classes']} are right."
    return words


def _held_out_answers(student: Artifact, split: str) -> dict[str, str]:
    """By each image's hash."""
    seen, saved = seen_images(student), student.tensors(PREDICTIONS)
    if not seen or f"{split}_logits" not in saved:
        return {}
    digests = (
        [seen["train"][row] for row in saved[f"{split}_rows"]] if split == CROSS_VALIDATED else seen[split]
    )
    answers = (student.manifest["classes"][own] for own in saved[f"{split}_logits"].argmax(1))
    return dict(zip(digests, answers, strict=True))
