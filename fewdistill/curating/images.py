"""Images as these commands read them: all of them, with no splits, and set against a student's own."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from datamodules import Entry, kinship
from datamodules.corrections import with_labels
from datamodules.detect import NAMED, datamodule_for
from datamodules.entries import UNLABELLED
from datamodules.masks import without_masks
from datamodules.store import ImageStore, Stored
from fewdistill.runs.folder import Run
from fewdistill.settings.overrides import CONFIG
from fewdistill_core.artifacts import Artifact
from fewdistill_core.errors import FewdistillError, require
from fewdistill_core.images.reading import Reader
from fewdistill_core.seen_images import seen_images

LEARNT_FROM = ("train", "val", UNLABELLED)
_SMALLEST = 8  # pixels, where only hashes and thumbnails are wanted


def labelled_entries(source: str, notes: list[str], label_files: Sequence[str] = ()) -> list[Entry]:
    """Of every split."""
    source = str(Path(source).expanduser())
    data = datamodule_for(source)(source)
    entries = with_labels(without_masks(data.list_images(), data.notes), label_files, data.notes)
    notes += data.notes
    entries = [entry for entry in entries if entry.split != UNLABELLED]
    require(entries, f"{source} has no labelled images. Give a folder of class folders, or a CSV manifest.")
    return entries


def decoded(entries: list[Entry], size: int = _SMALLEST) -> ImageStore:
    return ImageStore.decode([(entries, len(entries))], [size], Reader())


def path_of(entry: Entry) -> str:
    """One that holds wherever a CSV is saved."""
    return str(entry.image.absolute()) if isinstance(entry.image, Path) else entry.name


class Acquaintance:
    """Which images a student has met. Its folder knows exact copies, and its run's images show the rest."""

    def __init__(self, student: Artifact, splits: Sequence[str]) -> None:
        seen = seen_images(student)
        self.digests = {digest for split in splits for digest in (seen or {}).get(split, ())}
        self.own = _own_images(student, splits, self.digests if seen else None)
        self.is_known = bool(seen or self.own)

    def has_met(self, store: ImageStore) -> np.ndarray:
        """For each of the store's images, whether it is one of those, a copy, or of the same group."""
        found = np.array([image.digest in self.digests for image in store.images], bool)
        if not self.own or not store.images:
            return found
        # Labels are left out, since a copy that was filed under another class is still a copy.
        first, new = (
            len(self.own.images),
            [replace(image, entry=replace(image.entry, label="")) for image in store.images],
        )
        images = [*self.own.images, *(replace(image, row=first + image.row) for image in new)]
        thumbnails = np.concatenate([self.own.thumbnails[:first], store.thumbnails[: len(new)]])
        both = ImageStore(np.empty(0), images, [], thumbnails)
        groups = kinship.groups(images, kinship.copy_sets(both, images, near=True))
        return found | np.isin(groups[first:], groups[:first])


def distinct(store: ImageStore, images: Sequence[Stored]) -> list[Stored]:
    """One of each set of copies under each label."""
    sets = kinship.copy_sets(store, images, near=True).tolist()
    firsts = {
        (own, image.entry.label): image.row for own, image in reversed(list(zip(sets, images, strict=True)))
    }
    rows = set(firsts.values())
    return [image for image in images if image.row in rows]


def _own_images(student: Artifact, splits: Sequence[str], digests: set[str] | None) -> ImageStore | None:
    """None where the student has left its run, or the data has moved. Nothing is downloaded for this."""
    folder = student.folder.resolve().parent
    try:
        run = Run.stored(folder) if (folder / CONFIG).is_file() else None
        if not run or run.settings["data"]["source"] in NAMED.keys() - {"digits"}:
            return None
        data = run.load_data()
    except FewdistillError:
        return None
    members = data.splits | {UNLABELLED: data.unlabelled}
    if digests is not None:
        images = [image for image in data.store.images if image.digest in digests]
    elif data.fingerprint == student.manifest["data_fingerprint"]:
        images = [image for split in splits for image in members[split].images]
    else:
        return None
    return decoded([image.entry for image in images]) if images else None
