"""A CSV file that lists images and their labels."""

from dataclasses import replace
from pathlib import Path

from datamodules.base import ImageDataModule
from datamodules.entries import UNLABELLED, Entry
from datamodules.manifests.labels import as_meant, note_joined_labels, one_hot_labels
from datamodules.manifests.locator import Locator
from datamodules.manifests.split_columns import column_of_splits, split_columns, splits_of
from datamodules.manifests.table import read_rows
from fewdistill_core.errors import bullets, require


class ManifestDataModule(ImageDataModule):
    """Columns `path` and `label`, optionally `split` and `group`. Others can be the teachers' further tasks."""

    def list_images(self) -> list[Entry]:
        file = Path(str(self.source)).expanduser()
        if self.selection.is_version_one:
            rows = read_rows(file)[0]
            splits, locate = column_of_splits(rows, "split", file), Locator(file)
            names = {line: row["path"].replace("\\", "/") for line, row in rows.items()}
            return [
                Entry(names[line], row["label"], splits[line], locate(names[line], "", ""), row)
                for line, row in rows.items()
            ]
        return tidied(read_manifest(file, self.notes), self.notes)


def read_manifest(file: Path, notes: list[str], split: str = "train") -> list[Entry]:
    """Its rows as they stand. `split` is for those that no column holds out."""
    rows, headings = read_rows(file)
    pathless = [f"line {line}: no path" for line, row in rows.items() if not row["path"]]
    require(not pathless, f"{file} has rows that cannot be used:{bullets(pathless, 50)}")
    flags = split_columns(rows)
    if "label" in headings:
        labels = {line: row["label"] for line, row in rows.items()}
    else:
        flags = [column for column in flags if column != "train"]  # a class of vehicles
        free = {column: own for column, own in headings.items() if column not in ("path", "group", *flags)}
        labels = one_hot_labels(rows, free, file)
        headings = {column: own for column, own in headings.items() if own not in labels.values()}
    splits, locate = splits_of(rows, headings, flags, file, notes), Locator(file)
    entries = []
    for line, row in rows.items():
        name, own = row["path"].replace("\\", "/"), split if splits[line] == "train" else splits[line]
        entries.append(
            Entry(name, labels[line], own, locate(name, labels[line], own), row, row.get("group", ""))
        )
    return entries


def tidied(entries: list[Entry], notes: list[str]) -> list[Entry]:
    """A repeated row counts once, and a training row without a label is an unlabelled image."""
    labels, groups = as_meant([entry.label for entry in entries]), as_meant([entry.group for entry in entries])
    rows = zip(entries, labels, groups, strict=True)
    once = {(e.image, label, e.split): replace(e, label=label, group=group) for e, label, group in rows}
    note_joined_labels([label for label in labels if label], notes)
    blank = [entry for entry in once.values() if not entry.label]
    if spare := [entry.name for entry in blank if entry.split == "train"]:
        notes.append(f"{len(spare)} rows have no label, and are taken as unlabelled images:{bullets(spare, 3)}")
    if useless := [entry.name for entry in blank if entry.split != "train"]:
        notes.append(f"{len(useless)} held-out rows have no label, and are left out:{bullets(useless, 3)}")
    return [entry for entry in once.values() if entry.label] + [
        replace(entry, split=UNLABELLED) for entry in blank if entry.split == "train"
    ]
