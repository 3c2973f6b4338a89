"""Choosing the training, validation and test splits, by the images' content and the seed."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from datamodules import kinship
from datamodules.entries import SPLITS
from datamodules.selection import Selection
from datamodules.store import ImageStore, Stored
from fewdistill_core.errors import bullets, require
from fewdistill_core.seeding import derive_seed
from fewdistill_core.tasks import ONE_LABEL, task_named


class Duplicates(NamedTuple):
    """Which images are copies of each other, and which share a group."""

    copies: Mapping[int, int]  # by the store's row
    groups: Mapping[int, int]

    def sets(self, images: Sequence[Stored]) -> list[list[Stored]]:
        """Return each set of two or more copies."""
        by_set = defaultdict(list)
        for image in images:
            by_set[self.copies[image.row]].append(image)
        return [copies for copies in by_set.values() if len(copies) > 1]


def choose_splits(
    store: ImageStore, images: Sequence[Stored], classes: Sequence[str], selection: Selection, notes: list[str]
) -> tuple[dict[str, list[tuple[int, int, int]]], list[list[int]]]:
    """Return each split's members, and the rows of each set of copies.

    A member is an image's row, its group, and the row of the first of its copies.
    Images are ordered by content, so renaming or converting files changes nothing.
    """
    numbers = {name: number for number, name in enumerate(classes)}
    ordered = sorted(images, key=lambda i: (numbers[i.entry.label], derive_seed(selection.seed, i.digest)))
    task = task_named(selection.task, selection.good) if selection.rules.knows_products else ONE_LABEL
    copies = kinship.copy_sets(store, ordered, selection.near_copies, selection.rules.finds_groups, task)
    rows, groups = [image.row for image in ordered], kinship.groups(ordered, copies)
    duplicates = Duplicates(*(dict(zip(rows, numbers.tolist(), strict=True)) for numbers in (copies, groups)))
    notes += _notes_on_copies(ordered, duplicates)
    chosen = _divide(ordered, classes, duplicates, selection, notes)
    placed: dict[str, list[tuple[int, int, int]]] = {}
    earlier: dict[int, list[Stored]] = defaultdict(list)  # by group, the images of the splits before
    for split in SPLITS:
        wanted = {
            i.row for i in chosen[split] if not _leaks(i, earlier[duplicates.groups[i.row]], classes, selection)
        }
        members = [image for image in ordered if image.row in wanted]
        for image in members:
            earlier[duplicates.groups[image.row]].append(image)
        firsts = {(duplicates.copies[image.row], image.entry.label): image.row for image in reversed(members)}
        placed[split] = [
            (i.row, duplicates.groups[i.row], firsts[duplicates.copies[i.row], i.entry.label]) for i in members
        ]
        if not selection.rules.knows_kin:
            placed[split] = [(image.row,) * 3 for image in members]
        elif not selection.rules.scores_copies and split != "train":
            placed[split] = [(row, group, first) for row, group, first in placed[split] if row == first]
    if placed["test"] and not any(image.entry.split == "test" for image in images):
        notes.append(
            f"The data has no test split, so {len(placed['test'])} images are held out for testing. "
            "--data.test_share 0 trains on them too."
        )
    return placed, [[image.row for image in each] for each in duplicates.sets(ordered)]


def _leaks(image: Stored, related: Sequence[Stored], classes: Sequence[str], selection: Selection) -> bool:
    """Whether `related` images in earlier splits give its label away. A near-copy with another does not."""
    task, label = task_named(selection.task, selection.good), image.entry.label
    if not (task.has_classes and selection.rules.scores_other_labels):
        return bool(related)
    return any(
        other.digest == image.digest
        or task.agrees(other.entry.label, label, classes)
        or (other.entry.group and other.entry.group == image.entry.group)
        for other in related
    )


def _divide(
    ordered: Sequence[Stored],
    classes: Sequence[str],
    duplicates: Duplicates,
    selection: Selection,
    notes: list[str],
) -> dict[str, list[Stored]]:
    chosen = {split: [image for image in ordered if image.entry.split == split] for split in SPLITS}
    is_drawn = {split: not chosen[split] for split in ("val", "test")}
    earlier = {
        duplicates.groups[i.row]: selection.earlier[i.digest]
        for i in ordered
        if selection.earlier.get(i.digest) in SPLITS
    }
    for split in is_drawn:
        chosen[split] += [
            image for image in chosen["train"] if earlier.get(duplicates.groups[image.row]) == split
        ]
    chosen["train"] = [i for i in chosen["train"] if earlier.get(duplicates.groups[i.row], "train") == "train"]
    trained = {image.entry.label for image in chosen["train"]}
    for name in classes[: -1 if selection.good else None]:  # inspection's last stands for unseen kinds
        require(
            name in trained,
            f"Class {name!r} has no readable training image. Mend its files or remove the class.",
        )
    by_class: dict[str, list[Stored]] = {name: [] for name in classes}
    added: list[Stored] = []  # they come on top of `per_class`
    for image in sorted(chosen["train"], key=lambda image: derive_seed(selection.seed, image.checksum)):
        (added if image.entry.is_added and selection.per_class else by_class[image.entry.label]).append(image)
    sizes = Counter(duplicates.groups[image.row] for image in chosen["train"])
    movable = {group for group, size in sizes.items() if size == 1 or selection.rules.knows_kin}
    movable -= earlier.keys() | {duplicates.groups[image.row] for image in added}
    movable -= {
        duplicates.groups[image.row] for image in chosen["train"] if image.entry.is_guess or image.entry.offered
    }
    if selection.rules.accounts_for_all and any(image.entry.is_guess for image in chosen["train"]):
        is_drawn["test"] = False  # its labels would have helped to make those guesses

    def more_of(split: str, share: float) -> dict[str, int]:
        """What an earlier run held out counts towards a class's share."""
        held = Counter(image.entry.label for image in chosen[split])
        wanted = {
            name: max(1, round(share * (len(members) + held[name]))) for name, members in by_class.items()
        }
        return {name: count - held[name] for name, count in wanted.items()}

    if is_drawn["test"] and selection.test_share:
        wanted = {
            name: max(len(by_class[name]) - (selection.per_class or len(by_class[name])), count)
            for name, count in more_of("test", selection.test_share).items()
        }
        chosen["test"] += _hold_out(by_class, wanted, duplicates.groups, movable)
        tested = {image.entry.label for image in chosen["test"]}
        if lacking := [
            name
            for name, members in by_class.items()
            if sum(not i.entry.offered for i in members) > 1 and name not in tested
        ]:
            notes.append(
                f"These classes are copies or one group, and so have no test image:{bullets(lacking, 10)}"
            )
    by_class = {name: members[: selection.per_class] for name, members in by_class.items()}
    if short := [
        f"{name}: {len(members)}"
        for name, members in by_class.items()
        if 0 < len(members) < (selection.per_class or 0)
    ]:
        notes.append(f"per_class is {selection.per_class}, but these classes have fewer:{bullets(short, 10)}")
    if is_drawn["val"] and selection.val_share:
        chosen["val"] += _hold_out(by_class, more_of("val", selection.val_share), duplicates.groups, movable)
    return chosen | {"train": [image for members in by_class.values() for image in members] + added}


def _hold_out(
    by_class: Mapping[str, list[Stored]],
    wanted: Mapping[str, int],
    groups: Mapping[int, int],
    movable: set[int],
) -> list[Stored]:
    """Take whole groups out of `by_class`: some of each class if possible, and never its last image."""
    sizes: dict[int, Counter[str]] = defaultdict(Counter)
    for name, members in by_class.items():
        for image in members:
            sizes[groups[image.row]][name] += 1
    held: Counter[str] = Counter()
    taken: set[int] = set()

    def take_if_within(group: int, slack: float) -> None:
        def fits(name: str, size: int) -> bool:
            return held[name] + size <= min(slack * max(wanted[name], 1), len(by_class[name]) - 1)

        if group in movable and group not in taken and all(fits(*each) for each in sizes[group].items()):
            taken.add(group)
            held.update(sizes[group])

    for name, members in by_class.items():
        for image in members:
            if held[name] < wanted[name]:
                take_if_within(groups[image.row], 1.5)
    for name, members in by_class.items():
        for group in sorted((groups[image.row] for image in members), key=lambda group: sizes[group].total()):
            if wanted[name] > 0 and not held[name]:
                take_if_within(group, np.inf)
    held_out = [image for members in by_class.values() for image in members if groups[image.row] in taken]
    for members in by_class.values():
        members[:] = [image for image in members if groups[image.row] not in taken]
    return held_out


def _notes_on_copies(images: Sequence[Stored], duplicates: Duplicates) -> list[str]:
    named = defaultdict(set)
    for image in images:
        named[image.entry.group].add(image.entry.split)
    sets = [[image.entry for image in copies] for copies in duplicates.sets(images)]
    findings = {
        "split": "The same picture is in two splits; it is used only in the first of train, val and test:",
        "label": "The same picture is under two labels; both are kept, so remove the wrong one or, if both "
        "are right, pass --multi_label:",
    }
    notes = []
    for field, heading in findings.items():
        lines = []
        for entries in sets:
            examples = {getattr(entry, field): entry.name for entry in entries}
            is_scored = field == "split" and len({(e.split, e.label) for e in entries}) == len(
                {e.label for e in entries}
            )
            if len(examples) > 1 and not is_scored:
                lines.append(" = ".join(f"{name} ({value})" for value, name in examples.items()))
        if lines:
            notes.append(heading + bullets(lines, 3))
    if within := [entries for entries in sets if len({(e.split, e.label) for e in entries}) < len(entries)]:
        lines = [" = ".join(entry.name for entry in entries[:3]) for entries in within]
        notes.append(
            f"{sum(map(len, within))} images are copies or near-copies of {len(within)}. Each set stays on one "
            f"side of every split, and has one vote in an accuracy:{bullets(lines, 3)}"
        )
    if straddling := sorted(group for group, splits in named.items() if group and len(splits) > 1):
        notes.append(
            "These groups are in two splits; each is used only in the first of train, val and test:"
            + bullets(straddling, 10)
        )
    return notes
