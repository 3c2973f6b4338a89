"""The rows of `--labels` files, and a run's record of them, which holds when files have moved."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from datamodules.entries import GUESS_COLUMN, REMOVE
from datamodules.manifests.label_columns import label_columns
from datamodules.manifests.labels import as_meant, spelt_as
from datamodules.manifests.table import read_table
from datamodules.several_labels import as_cells, merged, spaced_apart, without_column
from fewdistill_core.errors import bullets, require, some
from fewdistill_core.files import read_json
from fewdistill_core.label_sets import unknown_for
from fewdistill_core.spreadsheet import as_typed

RECORD = "label_files.json"  # in a run's folder
_ROUNDED = re.compile(r"\d[.,]\d+E\+\d+")


@dataclass(frozen=True)
class Row:
    line: int
    path: str  # as it was written
    label: str
    was: str = ""  # the image's label before, where that is known
    place: str = ""  # where the image was found
    content: str = ""  # its file's size, and a hash
    is_guess: bool = False
    is_partial: bool = False  # it changes only the labels that it knows


def rows_of(
    file: Path, classes: Collection[str], recorded: Collection[Row], multi_label: bool, notes: list[str]
) -> list[Row]:
    """Those that have a label. One that stands as it was `recorded` keeps what was known of it."""
    rows, headings = table = read_table(file)
    several, cells = label_columns(table, file, multi_label, notes), None
    if several:
        others = without_column(classes, several.names.values())
        cells = {line: unknown_for(cell, others) for line, cell in several.cells.items()}
    elif multi_label and "label" in headings:
        cells = spaced_apart(rows, classes, notes)
    if cells:
        rows = {line: row | {"label": cells[line]} for line, row in rows.items()}
    require(
        cells or "label" in headings,
        f"{file} has no `label` column. Its columns are {some(headings.values(), 20)}.",
    )
    labels, before = (
        spelt_as(
            as_meant([as_typed(row.get(column, "")) for row in rows.values()], classes), [*classes, REMOVE]
        )
        for column in ("label", "was")
    )
    rounded = [
        f"line {n}: {label}"
        for n, label in zip(rows, labels, strict=True)
        if _ROUNDED.fullmatch(label) and label not in classes
    ]
    require(
        not rounded,
        f"A spreadsheet has rounded these labels of {file}:{bullets(rounded, 5)}\n"
        "Format the column as text, and type them again.",
    )
    if multi_label:
        by_path = defaultdict[str, list[str]](list)
        for row, cell in zip(rows.values(), as_cells(labels, classes), strict=True):
            by_path[row["path"]] += [cell] * bool(cell)
        labels = [
            label and merged(by_path[row["path"]]) for row, label in zip(rows.values(), labels, strict=True)
        ]
    spellings, known = dict[str, str](), {(row.path, row.label): row for row in recorded}
    labelled = []
    for (line, written), label, was in zip(rows.items(), labels, before, strict=True):
        label = label if label in classes else spellings.setdefault(label.casefold(), label)
        listed = Row(line, as_typed(written["path"]).replace("\\", "/"), label, was, is_partial=bool(several))
        is_guess = bool(written.get(GUESS_COLUMN))
        labelled += [replace(known.get((listed.path, label), listed), line=line, is_guess=is_guess)] * bool(
            label
        )
    return labelled


def record_of(run: str) -> Mapping[str, list[Row]]:
    """By label file. Before format version 3, a run kept only their names."""
    if (Path(run) / RECORD).is_file():
        return {file: [Row(**row) for row in rows] for file, rows in read_json(Path(run) / RECORD).items()}
    config = yaml.safe_load((Path(run) / "config.yaml").read_bytes())
    return {file: [] for file in config["data"].get("labels") or ()}
