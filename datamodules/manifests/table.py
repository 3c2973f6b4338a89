"""A label file of any format, read into rows with known column names."""

import json
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import ParseError

from datamodules.entries import clean_label
from datamodules.manifests.columns import Grid, NoLabels, column_name, roles_of
from datamodules.manifests.formats.coco import read_coco
from datamodules.manifests.formats.cvat import read_cvat
from datamodules.manifests.formats.delimited import read_delimited
from datamodules.manifests.formats.label_studio import read_label_studio
from datamodules.manifests.formats.plain_list import read_plain_list
from fewdistill_core.errors import FewdistillError, require, some

MAX_MANIFEST_BYTES = 200_000_000
SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".xml")

Rows = dict[int, dict[str, str]]  # by line


class Table(NamedTuple):
    rows: Rows
    headings: dict[str, str]  # each column's, as it was written


def read_table(file: Path, label_column: str | None = None) -> Table:
    require(file.is_file(), f"There is no file {file}.")
    require(
        file.stat().st_size <= MAX_MANIFEST_BYTES,
        f"{file} is over the limit of {MAX_MANIFEST_BYTES // 10**6} MB for a manifest.",
    )
    grid = _grid_of(file)
    headings, roles = list(map(clean_label, grid.headings)), roles_of(grid.headings, label_column)
    repeated = sorted({role for role in roles if role and roles.count(role) > 1})
    require(not repeated, f"{file} has two columns called {', '.join(repeated)}. Rename one.")
    if "path" not in roles or (label_column and "label" not in roles):
        wanted = label_column if "path" in roles else "path"
        raise NoLabels(f"{file} has no column {wanted!r}. Its columns are {some(filter(None, headings), 20)}.")
    require(grid.rows, f"{file} lists no images below its header.")
    # A cell also goes by its heading as it was written, which settings may name.
    keys = [(key, at) for names in (map(column_name, headings), roles) for at, key in enumerate(names) if key]
    rows = {
        line: {key: clean_label(cells[at]) if at < len(cells) else "" for key, at in keys}
        for line, cells in grid.rows.items()
    }
    return Table(rows, {role: heading for role, heading in zip(roles, headings, strict=True) if role})


def _grid_of(file: Path) -> Grid:
    try:
        if file.suffix.lower() == ".xml":
            return read_cvat(file)
        if file.suffix.lower() == ".json":
            content = json.loads(file.read_bytes())
            return read_label_studio(content) if isinstance(content, list) else read_coco(content)
        text = file.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise FewdistillError(
            f"{file} is not UTF-8 text. Save it as {'CSV ' * (file.suffix == '.csv')}UTF-8."
        ) from error
    except (ValueError, ParseError, RecursionError) as error:
        raise FewdistillError(f"{file} is not valid {file.suffix[1:].upper()}: {error}.") from error
    except (KeyError, TypeError, AttributeError) as error:
        raise NoLabels(
            f"{file} is no export of Label Studio, COCO or CVAT that can be read ({error!r})."
        ) from error
    if grid := read_plain_list(text) or read_delimited(file, text):
        return grid
    first = text.strip()[:200].partition("\n")[0]
    raise NoLabels(f"{file} has no header with a `path` and a `label` column. Its first line is {first!r}.")
