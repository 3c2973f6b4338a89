"""Every way of giving an image several labels, brought to one entry with one cell."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from datamodules.entries import REMOVE, UNLABELLED, Entry, clean_label
from datamodules.manifests.table import Rows
from fewdistill_core.errors import some
from fewdistill_core.files import content_of
from fewdistill_core.label_sets import NONE, joined, present_in, unknown_for, unknown_in

_SEPARATORS = re.compile(r"[;,|]| \+ ")


def spaced_apart(rows: Rows, known: Collection[str], notes: list[str]) -> dict[int, str]:
    """The `label` cells. Spaces part labels where nothing else does, and cells are mixtures of few words."""
    labels = {line: row["label"] for line, row in rows.items()}
    written = set(labels.values()) - {"", REMOVE, NONE}
    words = {cell: [cell] if cell in known else cell.split() for cell in written}
    vocabulary, lengths = set(chain(*words.values())), set(map(len, words.values()))
    are_mixtures = vocabulary <= set(known) or (len(vocabulary) < len(written) and 1 in lengths)
    is_one_row_each = len({row["path"] for row in rows.values()}) == len(rows)
    if not (are_mixtures and lengths - {1} and is_one_row_each) or any(map(_SEPARATORS.search, written)):
        return labels
    notes.append(
        f"Spaces are taken to part the labels {some(sorted(vocabulary), 10)}. If they do not, use ; for that."
    )
    return {line: ";".join(words.get(label, [label])) for line, label in labels.items()}


def as_cells(labels: Sequence[str], known: Iterable[str] = ()) -> list[str]:
    written = set(labels) - {"", REMOVE}
    spellings = {name.casefold(): name for name in known}

    def cell_of(label: str) -> str:
        is_list = label.startswith("[") and label.endswith("]")  # as pandas writes one
        parts = _SEPARATORS.split(label[1:-1] if is_list else label)
        names = (clean_label(part.strip(" '\"") if is_list else part) for part in parts)
        return merged(spellings.setdefault(name.casefold(), name) for name in names)

    cells = {label: cell_of(label) for label in sorted(written)}
    return [cells.get(label, label) for label in labels]


def merged(cells: Iterable[str]) -> str:
    cell = ";".join(cells)
    return REMOVE if REMOVE in present_in(cell) else joined(present_in(cell), unknown_in(cell))


def without_column(labels: Iterable[str], columns: Iterable[str]) -> list[str]:
    headings = set(map(str.casefold, columns))
    return [label for label in labels if label.casefold() not in headings]


def in_terms_of(entries: Sequence[Entry], known: Sequence[str], notes: list[str]) -> list[Entry]:
    """With labels spelt as the known ones are. One for which a file has no column is unknown there."""
    unchecked = {
        checked: without_column(known, checked)
        for checked in {entry.checked_for for entry in entries if entry.checked_for}
    }
    if names := sorted(set(chain(*unchecked.values()))):
        notes.append(f"A file has no column for {some(names, 10)}, which is then unknown for its images.")
    cells = as_cells([entry.label for entry in entries], known)
    return [
        replace(entry, label=unknown_for(cell, unchecked[entry.checked_for]) if entry.checked_for else cell)
        for entry, cell in zip(entries, cells, strict=True)
    ]


def with_label_sets(entries: Sequence[Entry], notes: list[str]) -> list[Entry]:
    """Repeated rows, and copies of a file in several class folders, become one image."""
    by_image: dict[object, list[Entry]] = defaultdict(list)
    columns = sorted({name for entry in entries for name in entry.checked_for})
    for entry in in_terms_of(entries, columns, notes):
        is_file = isinstance(entry.image, Path) and entry.split != UNLABELLED and entry.label != REMOVE
        by_image[(is_file and content_of(str(entry.image))) or id(entry), entry.split].append(entry)
    cells = {entry.label for entries in by_image.values() for entry in entries}
    if "" in cells and not any(cell.startswith(NONE) for cell in cells):
        notes.append(f"If images without a label were checked and have none, label them {NONE} or with zeros.")
    return [
        replace(first, label=merged(entry.label for entry in (first, *others))) if others else first
        for first, *others in by_image.values()
    ]
