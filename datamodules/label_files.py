"""The rows of `--labels` files, and a run's record of them, which holds when files have moved."""

import hashlib
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from datamodules.entries import GUESS_COLUMN
from datamodules.manifests.labels import as_meant, spelt_as
from datamodules.manifests.table import read_table
from fewdistill_core.errors import bullets, require, some
from fewdistill_core.files import read_json
from fewdistill_core.spreadsheet import as_typed

REMOVE = "(remove)"
RECORD = "label_files.json"  # in a run's folder
_SAMPLED = 2**16  # bytes at the start, the middle and the end of a file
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


def rows_of(file: Path, classes: Collection[str], recorded: Collection[Row]) -> list[Row]:
    """Those that have a label. One that stands as it was `recorded` keeps what was known of it."""
    rows, headings = read_table(file)
    require(
        "label" in headings, f"{file} has no `label` column. Its columns are {some(headings.values(), 20)}."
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
    spellings, known = dict[str, str](), {(row.path, row.label): row for row in recorded}
    labelled = []
    for (line, cells), label, was in zip(rows.items(), labels, before, strict=True):
        label = label if label in classes else spellings.setdefault(label.casefold(), label)
        row = Row(line, as_typed(cells["path"]).replace("\\", "/"), label, was)
        is_guess = bool(cells.get(GUESS_COLUMN))
        labelled += [replace(known.get((row.path, label), row), line=line, is_guess=is_guess)] * bool(label)
    return labelled


def record_of(run: str) -> Mapping[str, list[Row]]:
    """By label file. Before format version 3, a run kept only their names."""
    if (Path(run) / RECORD).is_file():
        return {file: [Row(**row) for row in rows] for file, rows in read_json(Path(run) / RECORD).items()}
    config = yaml.safe_load((Path(run) / "config.yaml").read_bytes())
    return {file: [] for file in config["data"].get("labels") or ()}


def content_of(place: str) -> str:
    """Nothing where there is no such file."""
    if not os.path.isfile(place):  # noqa: PTH113 (Path's raises on an overlong name)
        return ""
    size, digest = Path(place).stat().st_size, hashlib.sha256()
    with Path(place).open("rb") as stream:
        for start in (0, size // 2, max(0, size - _SAMPLED)):
            stream.seek(start)
            digest.update(stream.read(_SAMPLED))
    return f"{size}:{digest.hexdigest()[:24]}"
