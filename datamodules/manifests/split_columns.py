"""Which rows a manifest holds out, whatever it calls the column that says so."""

import re
from collections.abc import Mapping
from pathlib import Path

from datamodules.entries import SPLIT_NAMES, SPLITS, split_named
from datamodules.manifests.labels import binary_columns, truth_of
from datamodules.manifests.table import Rows
from fewdistill_core.errors import FewdistillError, bullets, require

_OWN_ROLES = ("path", "label", "group")
_FLAG = re.compile(
    r"(?:is|in|for|use_?for)?[_-]?(train|training|val|valid|validation|dev|test|testing|eval|hold_?out|held_?out)"
    r"(?:[_-]?(?:set|split|image|img|data|flag|only))?\??"
)
_SPLIT_HEADING = re.compile(r"split|partition|(?<![a-z])(?:k?fold|train_?test|train_?val)s?(?![a-z])")
_SPLIT_WORD = re.compile(r"(?<![a-z])(?:train|test|val|valid|validation|h[oe]ld_?out)(?:ing)?(?![a-z])")
_HELD_OUT_WORD = re.compile(
    r"(?:public|private|final)?[ _-]?"
    r"(?:test(?:ing)?|val(?:id(?:ation)?)?|dev|eval(?:uation)?|h[oe]ld[ _-]?out)[ _-]?\d*"
)


def split_columns(rows: Rows, headings: Mapping[str, str]) -> list[str]:
    """The columns of true and false that hold rows out."""
    return binary_columns(rows, filter(_FLAG.fullmatch, headings))


def splits_of(
    rows: Rows, headings: Mapping[str, str], flags: list[str], file: Path, notes: list[str]
) -> dict[int, str]:
    """Each line's split, or nothing where no column says. A row that any column holds out is held out."""
    others = [column for column in headings if column not in (*_OWN_ROLES, *flags)]
    values = {column: {row[column].casefold() for row in rows.values()} - {""} for column in others}
    if values.get("split"):
        worded = ["split"]
    else:
        worded = [column for column, own in values.items() if own and all(map(split_named, own))]
        worded = [
            column for column in worded if {split_named(value) for value in values[column]} != {"train"}
        ] or worded
        for column in others:
            if column not in worded and _is_unclear(column, values[column]):
                raise FewdistillError(
                    f"The column {headings[column]!r} of {file} seems to mark splits, but its values "
                    f"({', '.join(sorted(values[column])[:5])}) do not say which. "
                    "Add a column called split with train, val or test in each row, or remove that column."
                )
    readings = [column_of_splits(rows, column, file) for column in worded]
    require(
        all(reading == readings[0] for reading in readings),
        f"The columns {' and '.join(repr(headings[column]) for column in worded)} of {file} mark different "
        "splits. Call the one to use split.",
    )
    if not (readings or flags):
        return {}
    found = readings[0] if readings else dict.fromkeys(rows, "train")
    for column in sorted(flags, key=_marks_validation):
        marks_training = "train" in column
        # The only rows that are held out give the closing figures, and so must choose nothing.
        split = "val" if _marks_validation(column) and "test" in found.values() else "test"
        truths = {line: truth_of(row[column]) for line, row in rows.items()}
        # Where only the true cells are filled in, the empty ones are false.
        blank = None if False in truths.values() or True not in truths.values() else False
        for line, row in rows.items():
            is_held_out = (blank if truths[line] is None else truths[line]) == (not marks_training)
            if is_held_out and (found[line] == "train" or (split == "val" and _only_untrained(row, flags))):
                found[line] = split
    if used := [headings[column] for column in (*worded, *flags) if column != "split"]:
        sizes = ", ".join(f"{list(found.values()).count(split)} {split}" for split in SPLITS)
        notes.append(
            f"The splits come from the column {' and '.join(map(repr, used))} of {file.name}: {sizes}."
        )
    return found


def column_of_splits(rows: Rows, column: str, file: Path) -> dict[int, str]:
    found = {line: split_named(row.get(column) or "train") or "" for line, row in rows.items()}
    problems = [
        f"line {line}: the split {rows[line][column]!r} is not train, val or test"
        for line, split in found.items()
        if not split
    ]
    require(not problems, f"{file} has rows that cannot be used:{bullets(problems, 50)}")
    return found


def _marks_validation(column: str) -> bool:
    return bool(re.search("(?<!e)val|dev", column))


def _only_untrained(row: Mapping[str, str], flags: list[str]) -> bool:
    """Whether no column calls it a test row outright."""
    return not any(truth_of(row[flag]) for flag in flags if "train" not in flag and not _marks_validation(flag))


def _is_unclear(column: str, values: set[str]) -> bool:
    has_training = any(SPLIT_NAMES.get(value) == "train" for value in values)
    held_out = [value for value in values if _HELD_OUT_WORD.fullmatch(value)]
    by_values = held_out and (has_training or len(held_out) == len(values))
    is_flag = values and _SPLIT_WORD.search(column) and all(truth_of(value) is not None for value in values)
    by_heading = len(values) > 1 and (_SPLIT_HEADING.search(column) or _FLAG.fullmatch(column))
    return bool(by_values or is_flag or by_heading)
