"""A manifest that gives an image several labels, by a column of ones and zeros for each."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from datamodules.entries import GUESS_COLUMN, UNLABELLED_NAMES
from datamodules.manifests.columns import LABEL_NAMES, column_name
from datamodules.manifests.labels import is_gap, truth_of
from datamodules.manifests.split_columns import split_columns
from datamodules.manifests.table import Table
from fewdistill_core.errors import FewdistillError, bullets, require, some
from fewdistill_core.label_sets import joined, present_in

_DECIMALS = re.compile(r"[.,]0+$")
_MOSTLY = 0.8  # of a column's cells, which make its other cells look like slips


class SeveralLabelsFound(FewdistillError):
    """A file that can only mean that task."""


class LabelColumns(NamedTuple):
    names: dict[str, str]  # by column
    cells: dict[int, str]  # by line; empty for an unlabelled image


def label_columns(table: Table, file: Path, multi_label: bool | None, notes: list[str]) -> LabelColumns | None:
    """None for a file of another form, or of one label to an image."""
    rows = table.rows
    if multi_label is False or not (names := _names(table, bool(multi_label))):
        return None
    ticks = {line: {name: _tick(row[column]) for column, name in names.items()} for line, row in rows.items()}
    if not multi_label:
        if any(sum(map(bool, row.values())) > 1 for row in ticks.values()):
            raise SeveralLabelsFound(
                f"Some rows of {file} have several labels. Pass --multi_label, which needs the default recipe."
            )
        if len(names) > 1:  # or one slip would drop a class
            _refuse_slips(table, names, file, lambda cell: not cell or truth_of(cell) is not None)
        return None
    _refuse_slips(table, names, file, lambda cell: is_gap(cell) or _tick(cell) is not None)
    _check_names(table, names, file)
    notes.append(f"The labels are the columns {some(names.values(), 20)} of {file.name}.")
    if _has_only_ticks(table, names):
        notes.append("Only true cells are filled in, so the empty ones beside them are taken as false.")
        for line, row in ticks.items():
            row |= {
                name: False for column, name in names.items() if any(row.values()) and not rows[line][column]
            }
    if unused := [name for name in names.values() if not any(row[name] for row in ticks.values())]:
        notes.append(f"No row of {file.name} has {some(unused, 10)}.")
    return LabelColumns(names, {line: _cell(row) for line, row in ticks.items()})


def _tick(cell: str) -> bool | None:
    return truth_of(_DECIMALS.sub("", cell))


def _names(table: Table, multi_label: bool) -> dict[str, str]:
    rows, headings = table
    roles = {"path", "split", "group", GUESS_COLUMN, *UNLABELLED_NAMES}
    # A train may be in the picture.
    roles |= set(split_columns(rows, headings)) - ({"train"} if multi_label else set())

    def holds_ticks(column: str) -> bool:
        cells = [row[column] for row in rows.values() if not is_gap(row[column])]
        return sum(_tick(cell.removeprefix("-")) is not None for cell in cells) >= _MOSTLY * len(cells) > 0

    names = {
        column: heading for column, heading in headings.items() if column not in roles and holds_ticks(column)
    }
    if "label" not in headings:
        return names
    # A label may be called target, and the only column of a file by any name.
    is_generic = column_name(headings["label"]) in LABEL_NAMES
    is_one_of_them = multi_label and "label" in names and (names.keys() - {"label", "train"} or not is_generic)
    return names if is_one_of_them else {}


def _refuse_slips(table: Table, names: Mapping[str, str], file: Path, is_sound: Callable[[str], bool]) -> None:
    slips = [
        f"line {line}: {name} is {row[column]!r}"
        for line, row in table.rows.items()
        for column, name in names.items()
        if not is_sound(row[column])
    ]
    require(
        not slips,
        f"These cells of {file} are neither 1 nor 0:{bullets(slips, 10)}\n"
        "Leave a cell empty where you do not know, and remove a column that is no label.",
    )


def _check_names(table: Table, names: Mapping[str, str], file: Path) -> None:
    require(
        "train" not in names or "split" in table.headings,
        f"The column 'train' of {file} could be a label, or mark the training images. Call it trains, or "
        "is_train.",
    )
    unfit = [name for name in names.values() if present_in(name) != [name] or re.search(r"[,|]| \+ ", name)]
    require(
        not unfit,
        f"A label's name cannot hold ; , | or a lone +, or start with ?. Rename in {file}:{bullets(unfit, 5)}",
    )


def _has_only_ticks(table: Table, names: Mapping[str, str]) -> bool:
    """Zeros stand at most in rows of nothing else, which say that an image has no label."""
    rows = [[row[column] for column in names] for row in table.rows.values()]
    kinds = [set(map(_tick, cells)) for cells in rows]
    has_gaps = any("" in cells and True in kind for cells, kind in zip(rows, kinds, strict=True))
    return has_gaps and all(kind == {False} for kind in kinds if False in kind)


def _cell(ticks: Mapping[str, bool | None]) -> str:
    unknown = [name for name, tick in ticks.items() if tick is None]
    return joined(filter(ticks.get, ticks), unknown) if len(unknown) < len(ticks) else ""
