"""What a table's columns are for, whatever they are called."""

from collections.abc import Sequence
from typing import NamedTuple

from datamodules.entries import clean_label
from fewdistill_core.errors import FewdistillError

LABEL_NAMES = ("label", "class", "class_name", "category", "labels", "target", "classname", "choice")
_NO_LABELS = ("text", "caption", "prompt", "description")
_NAMES = {
    "path": (
        *("path", "image_path", "file_path", "filepath", "file_name", "filename", "file", "image"),
        *("filepaths", "img_path", "image_name", "fname", "img", "image_id", "img_id", "id"),
    ),
    "label": LABEL_NAMES,
    "split": ("split", "subset", "set"),
    "group": ("group", "group_id"),
}


class NoLabels(FewdistillError):
    """A file that does not say which images have which class."""


class Grid(NamedTuple):
    """What a format's reader gives."""

    headings: list[str]
    rows: dict[int, list[str]]  # by line, or by an image's place in the file


def column_name(text: str) -> str:
    return "_".join(clean_label(text).casefold().split())


def roles_of(headings: Sequence[str], label_column: str | None = None) -> list[str]:
    """Each column's name, which is `path`, `label`, `split` or `group` where it has that role."""
    columns, names = [column_name(heading) for heading in headings], _NAMES
    if label_column:
        names = {"label": (column_name(label_column),)} | {
            role: spellings for role, spellings in names.items() if role != "label"
        }
        if names["label"] != ("label",):
            columns = ["other_label" if column == "label" else column for column in columns]
    for role, spellings in names.items():
        if spelling := next((name for name in spellings if name in columns), None):
            columns = [role if column == spelling else column for column in columns]
    if (
        not label_column
        and len(columns) == 2
        and columns[0] == "path"
        and columns[1] not in ("", *_NAMES, *_NO_LABELS)
    ):
        columns[1] = "label"  # as in `id,breed`
    return columns
