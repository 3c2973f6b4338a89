"""Every way of giving an image several labels, brought to one entry with one cell."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from datamodules.entries import REMOVE, UNLABELLED, Entry, clean_label
from fewdistill_core.files import content_of
from fewdistill_core.label_sets import NONE, joined, present_in, unknown_in

_SEPARATORS = re.compile(r"[;,|]| \+ ")


def as_cells(labels: Sequence[str], known: Iterable[str] = ()) -> list[str]:
    """Spaces part labels too where nothing else does, if the cells are then mixtures of fewer words."""
    written = set(labels) - {"", REMOVE}
    has_words = not any(map(_SEPARATORS.search, written)) and len(
        {w for cell in written for w in cell.split()}
    ) < len(written)
    spellings = {name.casefold(): name for name in known}

    def cell_of(label: str) -> str:
        is_list = label.startswith("[") and label.endswith("]")  # as pandas writes one
        parts = (
            label.split() if has_words and not is_list else _SEPARATORS.split(label[1:-1] if is_list else label)
        )
        names = (clean_label(part.strip(" '\"") if is_list else part) for part in parts)
        return merged(spellings.setdefault(name.casefold(), name) for name in names)

    cells = {label: cell_of(label) for label in sorted(written)}
    return [cells.get(label, label) for label in labels]


def merged(cells: Iterable[str]) -> str:
    cell = ";".join(cells)
    return REMOVE if REMOVE in present_in(cell) else joined(present_in(cell), unknown_in(cell))


def with_label_sets(entries: Sequence[Entry], notes: list[str]) -> list[Entry]:
    """Repeated rows, and copies of a file in several class folders, become one image."""
    by_image: dict[object, list[Entry]] = defaultdict(list)
    for entry, cell in zip(entries, as_cells([entry.label for entry in entries]), strict=True):
        is_file = isinstance(entry.image, Path) and entry.split != UNLABELLED and cell != REMOVE
        by_image[(is_file and content_of(str(entry.image))) or id(entry), entry.split].append(
            replace(entry, label=cell)
        )
    cells = {entry.label for entries in by_image.values() for entry in entries}
    if "" in cells and not any(cell.startswith(NONE) for cell in cells):
        notes.append(f"If images without a label were checked and have none, label them {NONE}.")
    return [
        replace(first, label=merged(entry.label for entry in (first, *others))) if others else first
        for first, *others in by_image.values()
    ]
