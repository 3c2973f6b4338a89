"""A file that lists images and their labels."""

from dataclasses import replace
from pathlib import Path

from datamodules.base import ImageDataModule
from datamodules.entries import GUESS_COLUMN, UNLABELLED, Entry, split_named
from datamodules.manifests.columns import NoLabels, column_name
from datamodules.manifests.label_columns import label_columns
from datamodules.manifests.labels import (
    as_meant,
    binary_columns,
    classes_in_columns,
    is_one_hot,
)
from datamodules.manifests.locator import Locator
from datamodules.manifests.split_columns import column_of_splits, split_columns, splits_of
from datamodules.manifests.table import Rows, Table, read_table
from datamodules.several_labels import spaced_apart
from fewdistill_core.errors import bullets, require, some
from fewdistill_core.spreadsheet import as_typed


class ManifestDataModule(ImageDataModule):
    """Columns `path` and `label`, optionally `split` and `group`. Others can be the teachers' further tasks."""

    def list_images(self) -> list[Entry]:
        file = Path(str(self.source)).expanduser()
        if not self.selection.rules.reads_layouts:
            rows = read_table(file).rows
            names, splits = _names(rows), column_of_splits(rows, "split", file)
            locate = Locator(file, list(names.values()))
            return [Entry(names[n], row["label"], splits[n], locate(names[n]), row) for n, row in rows.items()]
        return tidied(
            entries_in(read_table(file, self.label_column), file, self.notes, self.multi_label), self.notes
        )


def entries_in(
    table: Table, file: Path, notes: list[str], multi_label: bool | None, split: str = "train"
) -> list[Entry]:
    """Its rows as they stand. `split` is for those that nothing holds out."""
    rows, headings = table
    pathless = [f"line {line}: no path" for line, row in rows.items() if not row["path"]]
    require(not pathless, f"{file} has rows that cannot be used:{bullets(pathless, 50)}")
    if several := label_columns(table, file, multi_label, notes):
        # They have no other role, though one be called person or train.
        taken = {*several.names, *map(column_name, several.names.values())}
        rows = {line: {c: cell for c, cell in row.items() if c not in taken} for line, row in rows.items()}
        classes = list(several.names)
        flags = split_columns(rows, {column: headings[column] for column in headings if column not in taken})
    elif is_one_hot(rows, headings, file):
        flags, classes = [], [column for column in headings if column != "path"]
    else:
        flags = split_columns(rows, headings)
        others = [column for column in headings if column not in ("group", *flags)]
        classes = [] if "label" in headings else binary_columns(rows, others)
        if "label" not in headings and len(classes) < 2:
            raise NoLabels(
                f"{file} has no `label` column, and no column of ones and zeros per class. Its columns are "
                f"{some(headings.values(), 20)}. Name the one with the classes as --data.label_column."
            )
    if several:
        labels = several.cells
    elif classes:
        labels = classes_in_columns(rows, {c: headings[c] for c in classes})
    else:
        labels = spaced_apart(rows, (), notes) if multi_label else {n: row["label"] for n, row in rows.items()}
    headings = {column: heading for column, heading in headings.items() if column not in classes}
    names, splits = _names(rows), splits_of(rows, headings, flags, file, notes)
    locate = Locator(file, list(names.values()))
    files = {
        line: locate(name, labels[line], splits[line] if splits else split) for line, name in names.items()
    }
    splits = splits or _splits_by_folder(files, labels, file, notes)
    splits = {line: split if named == "train" else named for line, named in splits.items()}
    groups = {line: row["group"] if "group" in headings else "" for line, row in rows.items()}
    checked = tuple(several.names.values()) if several else ()
    return [
        Entry(
            names[n],
            labels[n],
            splits[n],
            files[n],
            row,
            groups[n],
            is_guess=bool(row.get(GUESS_COLUMN)),
            checked_for=checked,
        )
        for n, row in rows.items()
    ]


def _names(rows: Rows) -> dict[int, str]:
    return {line: as_typed(row["path"]).replace("\\", "/") for line, row in rows.items()}


def _splits_by_folder(
    files: dict[int, Path], labels: dict[int, str], file: Path, notes: list[str]
) -> dict[int, str]:
    """Where no column says, files in train/ and test/ are in those splits."""
    splits = {}
    for line, path in files.items():
        folders = path.parent.parts[len(file.parent.parts) if path.is_relative_to(file.parent) else 0 :]
        named = (split_named(folder) for folder in reversed(folders) if folder != labels[line])
        splits[line] = next(filter(None, named), None)
    if "train" not in splits.values() or not {"val", "test"} & set(splits.values()):
        return dict.fromkeys(files, "train")
    notes.append(f"{file.name} has no split column, so the folders of its files give the splits.")
    return {line: named or "train" for line, named in splits.items()}


def tidied(entries: list[Entry], notes: list[str]) -> list[Entry]:
    """A repeated row counts once, and a training row without a label is an unlabelled image."""
    labels, groups = (
        as_meant([as_typed(entry.label) for entry in entries]),
        as_meant([entry.group for entry in entries]),
    )
    rows = zip(entries, labels, groups, strict=True)
    once = {(e.image, label, e.split): replace(e, label=label, group=group) for e, label, group in rows}
    blank = [entry for entry in once.values() if not entry.label]
    if spare := [entry.name for entry in blank if entry.split == "train"]:
        notes.append(f"{len(spare)} rows have no label, and are taken as unlabelled images:{bullets(spare, 3)}")
    if useless := [entry.name for entry in blank if entry.split != "train"]:
        notes.append(f"{len(useless)} held-out rows have no label, and are left out:{bullets(useless, 3)}")
    return [entry for entry in once.values() if entry.label] + [
        replace(entry, split=UNLABELLED) for entry in blank if entry.split == "train"
    ]
