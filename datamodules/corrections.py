"""`--labels`: CSV files that add and correct labels, so that no image has to be moved."""

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from datamodules.entries import UNLABELLED, Entry
from datamodules.manifests.labels import as_meant
from datamodules.manifests.locator import Locator
from datamodules.manifests.table import read_rows
from fewdistill_core.errors import bullets, require, suggestion
from fewdistill_core.spreadsheet import as_typed

REMOVE = "(remove)"


def with_labels(entries: Sequence[Entry], files: Sequence[str], notes: list[str]) -> list[Entry]:
    """Later files win. An empty label changes nothing."""
    found = list(entries)
    for file in (Path(name).expanduser() for name in files):
        places = [_place(entry) for entry in found]
        classes = {entry.label for entry in found} - {""}
        wanted = _read(file, found, places, classes, notes)
        known = set(places)
        added = [Entry(place, "", UNLABELLED, Path(place)) for place in wanted if place not in known]
        pairs = list(zip(found + added, places + [entry.name for entry in added], strict=True))
        changes = [
            (entry, wanted[place]) for entry, place in pairs if wanted.get(place, entry.label) != entry.label
        ]
        notes.append(_note(file, changes, classes))
        found = [_labelled(entry, wanted.get(place)) for entry, place in pairs if wanted.get(place) != REMOVE]
    return found


def respelt(entries: Sequence[Entry], classes: Collection[str]) -> list[Entry]:
    """With each label as `classes` spell it, where that is clear."""
    known, spellings = set(classes), _spellings(classes)
    return [e if e.label in known else replace(e, label=spellings.get(_key(e.label), e.label)) for e in entries]


def _place(entry: Entry) -> str:
    return os.path.realpath(entry.image) if isinstance(entry.image, Path) else entry.name


def _labelled(entry: Entry, label: str | None) -> Entry:
    if not label:
        return entry
    return replace(entry, label=label, split="train" if entry.split == UNLABELLED else entry.split)


def _read(
    file: Path, entries: Sequence[Entry], places: Sequence[str], classes: Collection[str], notes: list[str]
) -> dict[str, str]:
    """The label for each image's place."""
    rows, headings = read_rows(file)
    require("label" in headings, f"{file} has no `label` column.")
    names = {line: as_typed(row["path"]).replace("\\", "/") for line, row in rows.items()}
    labels = as_meant([as_typed(row["label"]) for row in rows.values()])
    locate, by_name = (
        Locator(file, list(names.values())),
        {e.name: own for e, own in zip(entries, places, strict=True)},
    )
    spellings = _spellings([*classes, REMOVE])
    wanted: dict[str, str] = {}
    missing, clashes = [], []
    for (line, name), written in zip(names.items(), labels, strict=True):
        if not written:
            continue
        label = written if written in classes else spellings.setdefault(_key(written), written)
        near = next(filter(os.path.isfile, (file.parent / name, Path(name))), None)
        place = os.path.realpath(near) if near else by_name.get(name) or os.path.realpath(locate(name))
        if name not in by_name and not os.path.isfile(place):  # noqa: PTH113 (Path's raises on an overlong name)
            missing += [f"line {line}: {name or 'no path'}"] * (label != REMOVE)
        elif wanted.setdefault(place, label) != label:
            clashes.append(f"line {line}: {name} is {label}, and {wanted[place]} above")
    require(not clashes, f"{file} gives an image two labels:{bullets(clashes, 10)}")
    if missing:
        problem = f"{file} labels files that are not there:{bullets(missing, 10)}"
        # Deleting a file is one way to act on an audit.
        require("problem" in headings and wanted, f"{problem}\nMend their paths, or delete those rows.")
        notes.append(problem)
    return wanted


def _spellings(classes: Collection[str]) -> dict[str, str]:
    keys = [_key(name) for name in classes]
    return {key: name for key, name in zip(keys, classes, strict=True) if keys.count(key) == 1}


def _key(label: str) -> str:
    """What is left of a label once a spreadsheet has changed its case, or taken it for a number."""
    try:
        return repr(float(label.replace(",", ".")))
    except ValueError:
        return label.casefold()


def _note(file: Path, changes: Sequence[tuple[Entry, str]], classes: Collection[str]) -> str:
    removed = sum(label == REMOVE for _, label in changes)
    added = sum(not entry.label and label != REMOVE for entry, label in changes)
    note = f"{file.name} adds {added} labels, corrects {len(changes) - added - removed} and removes {removed}."
    new = sorted({label for _, label in changes} - {*classes, REMOVE})
    lines = [f"{name!r}.{suggestion(name, classes)}" for name in new]
    return note + (f" These classes are new:{bullets(lines, 10)}" if new else "")
