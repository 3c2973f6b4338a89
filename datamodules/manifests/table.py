"""A CSV file as people save it, read into rows with known column names."""

import csv
import io
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from datamodules.entries import clean_label
from fewdistill_core.errors import FewdistillError, require

MAX_MANIFEST_BYTES = 200_000_000
_HEADER_WITHIN_LINES = 30
_DELIMITERS = ",;\t|"
_NO_LABELS = ("text", "caption", "prompt", "description")
_COLUMN_NAMES = {
    "path": (
        *("path", "image_path", "file_path", "filepath", "file_name", "filename", "file", "image"),
        *("filepaths", "img_path", "image_name", "fname", "img", "image_id", "img_id", "id"),
    ),
    "label": ("label", "class", "class_name", "category", "labels", "target"),
    "split": ("split", "subset", "set"),
    "group": ("group", "group_id"),
}

Rows = dict[int, dict[str, str]]  # by line


class NoLabels(FewdistillError):
    """A table that does not say which images have which class."""


def read_rows(file: Path) -> tuple[Rows, dict[str, str]]:
    """The rows, and each column's heading as it was written."""
    require(file.is_file(), f"There is no file {file}.")
    require(
        file.stat().st_size <= MAX_MANIFEST_BYTES,
        f"{file} is over the limit of {MAX_MANIFEST_BYTES // 10**6} MB for a manifest.",
    )
    try:
        text = io.StringIO(file.read_text("utf-8-sig"))
        header_line, delimiter, header, written = _find_header(text, file)
        rows = dict(_rows(text, file, header_line, delimiter, header))
    except UnicodeDecodeError as error:
        raise FewdistillError(f"{file} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except csv.Error as error:
        raise FewdistillError(f"{file} is not valid CSV: {error}. Look for an unclosed quote.") from error
    for row in rows.values():  # a teacher's task goes by the heading as it was written
        row |= {column_name(own): row[role] for role, own in zip(header, written, strict=True) if role}
    require(rows, f"{file} lists no images below its header.")
    return rows, {column: heading for column, heading in zip(header, written, strict=True) if column}


def column_name(text: str) -> str:
    return "_".join(clean_label(text).casefold().split())


def _rows(
    text: io.StringIO, file: Path, header_line: int, delimiter: str, header: list[str]
) -> Iterator[tuple[int, dict[str, str]]]:
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
    for raw_cells in reader:
        cells, line = [clean_label(cell) for cell in raw_cells], header_line + reader.line_num
        if not any(cells):
            continue
        require(
            not any(cells[len(header) :]),
            f"{file}, line {line}, has more cells than the header. "
            f"Put quotes around a value with {delimiter!r} in it.",
        )
        cells += [""] * (len(header) - len(cells))
        row = {column: cell for column, cell in zip(header, cells, strict=False) if column}
        require(
            "\n" not in row["path"] + row.get("label", ""),
            f"{file} has an unclosed quote that swallows the rows up to line {line}.",
        )
        yield line, row


def _find_header(text: io.StringIO, file: Path) -> tuple[int, str, list[str], list[str]]:
    """The first line that names a path and a label column or, failing that, a path and two others.

    Titles and notes may stand above it.
    """
    found = []
    for number, line in enumerate(lines := list(islice(text, _HEADER_WITHIN_LINES)), 1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = [column_name(cell) for cell in cells]
            for role, names in _COLUMN_NAMES.items():
                if name := next((name for name in names if name in header), None):
                    header = [role if column == name else column for column in header]
            if len(header) == 2 and header[0] == "path" and header[1] not in ("", *_COLUMN_NAMES, *_NO_LABELS):
                header[1] = "label"  # as in `id,breed`
            if "path" in header and ("label" in header or len(header) > 2):
                found.append((number, delimiter, header, [clean_label(cell) for cell in cells]))
    if not found:
        raise NoLabels(f"{file} has no header with a `path` and a `label` column in its first lines.")
    best = min(found, key=lambda each: "label" not in each[2])
    repeated = sorted({column for column in best[2] if column and best[2].count(column) > 1})
    require(not repeated, f"{file} has two columns called {', '.join(repeated)}. Rename one.")
    text.seek(sum(map(len, lines[: best[0]])))
    return best
