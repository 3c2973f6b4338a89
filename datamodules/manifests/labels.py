"""A manifest's labels as they were meant, after a spreadsheet or pandas has been at them."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from datamodules.manifests.table import Rows
from fewdistill_core.errors import bullets, require

_TRUTHS = dict.fromkeys(["1", "1.0", "true", "yes", "y", "t", "x"], True) | dict.fromkeys(
    ["0", "0.0", "false", "no", "n", "f"], False
)
_FORMULA_ERROR = re.compile(r"#(N/A|REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!|NV)|<NA>|nan|NaN")
_GAPS_AMONG_NUMBERS = ("na", "n/a", "null", "none", "?", "-")  # among words, these may be classes
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?")
_WHOLE = re.compile(r"([+-]?\d+)[.,]0+")
_SEPARATORS = re.compile(r"\s*[;,|+/&]\s*")


def truth_of(cell: str) -> bool | None:
    return _TRUTHS.get(cell.casefold())


def one_hot_labels(rows: Rows, headings: Mapping[str, str], file: Path) -> dict[int, str]:
    """From a column of ones and zeros per class. `headings` are those that have no other role."""
    classes = [c for c in headings if all(truth_of(row[c] or "0") is not None for row in rows.values())]
    require(
        len(classes) > 1,
        f"{file} has no header with a `path` and a `label` column, and no column of ones and zeros per class.",
    )
    return {line: " + ".join(headings[c] for c in classes if truth_of(row[c])) for line, row in rows.items()}


def as_meant(labels: Sequence[str]) -> list[str]:
    """Empty for a cell that holds no label. `1` and `1.0` are one class."""
    written = {label for label in labels if not _FORMULA_ERROR.fullmatch(label)} - {""}
    words = {label for label in written if not _NUMBER.fullmatch(label)}
    if len(written - words) > 1 and all(word.casefold() in _GAPS_AMONG_NUMBERS for word in words):
        written -= words
    meant = {
        label: whole[1] if (whole := _WHOLE.fullmatch(label)) and whole[1] in written else label
        for label in written
    }
    return [meant.get(label, "") for label in labels]


def note_joined_labels(labels: Sequence[str], notes: list[str]) -> None:
    classes = set(labels)

    def is_joined(label: str) -> bool:
        return any(
            len(parts) > 1 and set(parts) <= classes for parts in (label.split(), _SEPARATORS.split(label))
        )

    if joined := sorted(filter(is_joined, classes)):
        notes.append(
            "These look like two labels or more. An image has one class, so each is taken as one class:"
            + bullets(joined, 10)
        )
