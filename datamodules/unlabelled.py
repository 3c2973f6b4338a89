"""Images without labels, which the merger and the distiller see beside the training split."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from datamodules.entries import Entry, clean_label
from datamodules.splits import Split
from datamodules.store import Stored
from fewdistill_core.batches import NO_LABEL
from fewdistill_core.errors import bullets, require
from fewdistill_core.images import is_image_name, walk_files

UNLABELLED = "unlabelled"


def list_unlabelled(folder: Path, notes: list[str]) -> list[Entry]:
    require(folder.is_dir(), f"--unlabelled is {folder}, which is not a folder.")
    names = {path: f"{folder.name}/{path.relative_to(folder).as_posix()}" for path in walk_files(folder)}
    entries = [Entry(name, "", UNLABELLED, path) for path, name in names.items() if is_image_name(path)]
    require(entries, f"--unlabelled is {folder}, which holds no images.")
    if others := [name for path, name in names.items() if not is_image_name(path)]:
        notes.append(f"These files are not in a known image format and are left out:{bullets(others, 3)}")
    return entries


def without_its_class(labelled: Sequence[Entry], folder: Path) -> list[Entry]:
    """An unlabelled folder that lies among the class folders is no class."""
    name, place = clean_label(folder.name), folder.resolve()

    def is_inside(entry: Entry) -> bool:
        return isinstance(entry.image, Path) and any(above.resolve() == place for above in entry.image.parents)

    return [entry for entry in labelled if not (entry.label == name and is_inside(entry))]


def unlabelled_split(images: Sequence[Stored], splits: Mapping[str, Split], notes: list[str]) -> Split:
    """One copy of each image that no labelled split has, in an order that its content fixes."""
    found = {image.digest: image for image in images}
    held_out = {image.digest for name in ("val", "test") for image in splits[name].images}
    if leaks := [image.entry.name for digest, image in found.items() if digest in held_out]:
        notes.append(
            f"These unlabelled images are validation or test images, and are left out:{bullets(leaks, 3)}"
        )
    taken = held_out | {image.digest for image in splits["train"].images}
    kept = [found[digest] for digest in sorted(found.keys() - taken)]
    if found and not kept:
        notes.append("Every unlabelled image is a copy of a labelled one, so none is used.")
    return Split(
        kept, np.array([image.row for image in kept], np.int64), np.full(len(kept), NO_LABEL, np.int64)
    )
