"""A CSV file that lists images and their labels."""

import csv
import io
import os
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path

from datamodules.base import ImageDataModule
from datamodules.entries import SPLIT_NAMES, Entry, clean_label
from fewdistill_core.errors import FewdistillError, bullets, require

MAX_MANIFEST_BYTES = 200_000_000
_HEADER_WITHIN_LINES = 30
_DELIMITERS = ",;\t|"
_COLUMN_NAMES = {
    "path": ("path", "image_path", "file_path", "filepath", "file_name", "filename", "file", "image"),
    "label": ("label", "class", "class_name", "category"),
    "split": ("split", "subset", "set"),
}


class ManifestDataModule(ImageDataModule):
    """Columns `path` and `label`, optionally `split`. Other columns can be the teachers' further tasks."""

    def list_images(self) -> list[Entry]:
        file = Path(str(self.source)).expanduser()
        try:
            rows = list(_rows(file))
        except csv.Error as error:
            raise FewdistillError(f"{file} is not valid CSV: {error}. Look for an unclosed quote.") from error
        require(rows, f"{file} lists no images below its header.")
        locate = _Locator(file.parent)
        entries, problems = [], []
        for line, row in rows:
            name, label = row.pop("path").replace("\\", "/"), row.pop("label")
            split = row.pop("split", "") or "train"
            if not name or not label:
                problems.append(f"line {line}: no {'label' if name else 'path'}")
            elif split.casefold() not in SPLIT_NAMES:
                problems.append(f"line {line}: the split {split!r} is not train, val or test")
            else:
                entries.append(Entry(name, label, SPLIT_NAMES[split.casefold()], locate(name), row))
        require(not problems, f"{file} has rows that cannot be used:{bullets(problems, 50)}")
        return entries


def _rows(file: Path) -> Iterator[tuple[int, dict[str, str]]]:
    require(file.is_file(), f"There is no file {file}.")
    require(
        file.stat().st_size <= MAX_MANIFEST_BYTES,
        f"{file} is over the limit of {MAX_MANIFEST_BYTES // 10**6} MB for a manifest.",
    )
    try:
        text = io.StringIO(file.read_text("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise FewdistillError(f"{file} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    header_line, delimiter, header = _find_header(text, file)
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
            "\n" not in row["path"] + row["label"],
            f"{file} has an unclosed quote that swallows the rows up to line {line}.",
        )
        yield line, row


def _find_header(text: io.StringIO, file: Path) -> tuple[int, str, list[str]]:
    """The first line that names a path and a label column; titles and notes may stand above it."""
    for number, line in enumerate(islice(text, _HEADER_WITHIN_LINES), 1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = [column_name(cell) for cell in cells]
            for role, names in _COLUMN_NAMES.items():
                if found := next((name for name in names if name in header), None):
                    header = [role if column == found else column for column in header]
            if "path" in header and "label" in header:
                repeated = sorted({column for column in header if column and header.count(column) > 1})
                require(not repeated, f"{file} has two columns called {', '.join(repeated)}. Rename one.")
                return number, delimiter, header
    raise FewdistillError(f"{file} has no header with a `path` and a `label` column in its first lines.")


def column_name(text: str) -> str:
    return "_".join(clean_label(text).casefold().split())


class _Locator:
    """Finds files as Windows and macOS would, whatever the letter case and the encoding of accents."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.listing = lru_cache(maxsize=1024)(self._list)

    def __call__(self, name: str) -> Path:
        return self._respell(self.root / name)

    def _respell(self, path: Path) -> Path:
        if os.path.exists(path) or path.parent == path:  # noqa: PTH110 (Path.exists raises on an overlong name)
            return path
        parent = self._respell(path.parent)
        matches = self.listing(parent).get(_folded(path.name), [])
        return parent / (matches[0] if len(matches) == 1 else path.name)

    @staticmethod
    def _list(folder: Path) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for child in folder.iterdir() if os.path.isdir(folder) else ():  # noqa: PTH112
            names.setdefault(_folded(child.name), []).append(child.name)
        return names


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
