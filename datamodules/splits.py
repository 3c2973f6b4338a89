"""Training, validation and test splits, fixed by the images' content and the seed."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from datamodules.entries import SPLITS
from datamodules.selection import Selection
from datamodules.store import Stored
from fewdistill_core.errors import bullets, require
from fewdistill_core.seeding import derive_seed


@dataclass(frozen=True)
class Split:
    images: list[Stored]
    rows: np.ndarray  # in the store
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.images)


def make_splits(
    images: Sequence[Stored], classes: Sequence[str], selection: Selection, notes: list[str]
) -> dict[str, Split]:
    """Images are ordered by content, so renaming or converting files changes nothing."""
    numbers = {name: number for number, name in enumerate(classes)}
    ordered = sorted(images, key=lambda i: (numbers[i.entry.label], derive_seed(selection.seed, i.digest)))
    notes += _report_copies(ordered)
    given = {split: [image for image in ordered if image.entry.split == split] for split in SPLITS}
    chosen = {"train": [], "val": list(given["val"]), "test": list(given["test"])}
    copies = Counter(image.digest for image in given["train"])
    by_class = defaultdict(list)
    # Who is held out must not depend on image_size, as a digest does.
    for image in sorted(given["train"], key=lambda image: derive_seed(selection.seed, image.checksum)):
        by_class[image.entry.label].append(image)
    short = []
    for name in classes:
        members = by_class[name]
        require(members, f"Class {name!r} has no readable training image. Mend its files or remove the class.")
        if not given["test"] and selection.test_share:
            surplus = len(members) - (selection.per_class or len(members))
            wanted = max(surplus, round(selection.test_share * len(members)))
            chosen["test"] += _hold_out(members, wanted, copies)
        members = members[: selection.per_class]
        if len(members) < (selection.per_class or 0):
            short.append(f"{name}: {len(members)}")
        if not given["val"] and selection.val_share:
            chosen["val"] += _hold_out(members, round(selection.val_share * len(members)), copies)
        chosen["train"] += members
    if short:
        notes.append(f"per_class is {selection.per_class}, but these classes have fewer:{bullets(short, 10)}")
    seen: set[str] = set()
    for split in SPLITS:
        rows = {image.row for image in chosen[split] if image.digest not in seen}
        chosen[split] = [image for image in ordered if image.row in rows]
        seen |= {image.digest for image in chosen[split]}
    if not given["test"] and chosen["test"]:
        notes.append(
            f"The data has no test split, so {len(chosen['test'])} images are held out for testing. "
            "--data.test_share 0 trains on them too."
        )
    return {
        split: Split(
            members,
            np.array([image.row for image in members], np.int64),
            np.array([numbers[image.entry.label] for image in members], np.int64),
        )
        for split, members in chosen.items()
    }


def _hold_out(members: list[Stored], wanted: int, copies: Counter[str]) -> list[Stored]:
    """Take images that have no copy out of `members`: at least one, and never the last."""
    taken = [image for image in members if copies[image.digest] == 1][: min(max(wanted, 1), len(members) - 1)]
    rows = {image.row for image in taken}
    members[:] = [image for image in members if image.row not in rows]
    return taken


def _report_copies(images: Sequence[Stored]) -> list[str]:
    groups = defaultdict(list)
    for image in images:
        groups[image.digest].append(image.entry)
    findings = {
        "split": "The same image is in two splits; it is used only in the first of train, val and test:",
        "label": "The same image is under two labels; both are kept, so remove the wrong one:",
    }
    notes = []
    for field, heading in findings.items():
        clashes = [g for g in groups.values() if len(g) > 1 and len({getattr(entry, field) for entry in g}) > 1]
        if clashes:
            lines = (" = ".join(f"{entry.name} ({getattr(entry, field)})" for entry in g[:5]) for g in clashes)
            notes.append(heading + bullets(lines, 50))
    return notes
