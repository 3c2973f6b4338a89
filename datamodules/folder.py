"""A folder of class folders or of label files, with or without split folders above them."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from datamodules.base import ImageDataModule
from datamodules.entries import UNLABELLED_NAMES, Entry, clean_label, split_named
from datamodules.manifest import read_manifest, tidied
from datamodules.manifests.table import NoLabels
from fewdistill_core.errors import bullets, require, some
from fewdistill_core.images.finding import is_image_name, walk_files

_LABEL_FILES = ("_classes.csv", "metadata.csv", "labels.csv")

File = tuple[Path, tuple[str, ...]]  # with the folders that say what it is, and its name


class FolderDataModule(ImageDataModule):
    """Images in `CLASS/...` or in `train/CLASS/...`, `val/CLASS/...` and `test/CLASS/...`."""

    def list_images(self) -> list[Entry]:
        root = Path(str(self.source)).expanduser()
        require(root.is_dir(), f"There is no folder {root}.")
        depth = len(root.parts)
        files = [(path, path.parts[depth:]) for path in walk_files(root)]
        images = [(path, parts) for path, parts in files if is_image_name(path)]
        images = [(path, parts) for path, parts in images if parts[0].casefold() not in UNLABELLED_NAMES]
        require(images, f"{root} holds no images. Give a folder that holds one folder of images per class.")
        if self.selection.rules_version > 1:
            if entries := self._from_label_files(root, files, images):
                return entries
            images = _splits_first(_unwrapped(images), root)
        has_splits = _has_splits([parts for _, parts in images], root)
        self._check_top_level([parts for _, parts in images], has_splits, root)
        entries, unplaced = [], []
        for path, parts in images:
            name, split = "/".join(path.parts[depth:]), split_named(parts[0]) if has_splits else "train"
            if split and len(parts) > 1 + has_splits:
                entries.append(Entry(name, clean_label(parts[has_splits]), split, path))
            else:
                unplaced.append(name)
        if unplaced:
            self.notes.append(f"These images are in no class folder and are left out:{bullets(unplaced, 3)}")
        if others := ["/".join(parts) for path, parts in files if len(parts) > 1 and not is_image_name(path)]:
            self.notes.append(
                f"These files are not in a known image format and are left out:{bullets(others, 3)}"
            )
        return entries

    def _from_label_files(self, root: Path, files: list[File], images: list[File]) -> list[Entry]:
        """Nothing where they list few of the images, or give no labels."""
        entries, notes = [], list[str]()
        for file in (path for path, _ in files if path.name.casefold() in _LABEL_FILES):
            folder = file.parent.relative_to(root)
            split = next(filter(None, map(split_named, reversed(folder.parts))), "train")
            try:
                entries += [
                    replace(e, name=(folder / e.name).as_posix()) for e in read_manifest(file, notes, split)
                ]
            except NoLabels as error:
                self.notes.append(f"{error} It is passed over.")
        listed = {entry.image for entry in entries}
        unlisted = [path.relative_to(root) for path, _ in images if path not in listed]
        missed = [
            path for path in unlisted if not any(own.casefold().startswith("test") for own in path.parent.parts)
        ]
        if len(missed) > len(entries):
            self.notes += ["The label files list under half of the images, and are passed over."] * bool(
                entries
            )
            return []
        if unlisted and entries:
            notes.append(
                f"These images are in no label file and are left out:{bullets(map(Path.as_posix, unlisted), 3)}"
            )
        self.notes += notes
        return tidied(entries, self.notes)

    def _check_top_level(self, images: list[tuple[str, ...]], has_splits: bool, root: Path) -> None:
        """Top folders with the same sub-folders may be splits, or classes; the names do not always tell."""
        inside = defaultdict(set)
        for parts in images:
            if len(parts) > 2:
                inside[parts[0]].add(parts[1])
        if len(inside) < 2 or len(shared := set.intersection(*inside.values())) < 2:
            return
        likeness = f"The folders {some(sorted(inside), 3)} all hold the sub-folders {some(sorted(shared), 3)}"
        if not has_splits:
            self.notes.append(
                f"{likeness}, and are taken for the classes. If they are splits, call them train, val and test."
            )
        require(
            not has_splits or len({split_named(name) for name in inside} - {None}) > 1,
            f"{likeness}, so they could be splits or classes. In {root}, call splits train, val and test, "
            "or give the class called train another name.",
        )


def _unwrapped(images: list[File]) -> list[File]:
    """Without a folder that holds everything, or everything of a split, as unpacking an archive leaves them."""
    while len({parts[0] for _, parts in images}) == 1 and all(len(parts) > 2 for _, parts in images):
        if split_named(images[0][1][0]) and not _holds_splits(parts[1:] for _, parts in images):
            break
        images = [(path, parts[1:]) for path, parts in images if parts[1].casefold() not in UNLABELLED_NAMES]
    inside = defaultdict(set)
    for _, parts in images:
        inside[parts[0]].add(parts[1] if len(parts) > 3 else "")
    wrapped = {
        top
        for top, (own, *others) in inside.items()
        if split_named(top) and not others and (split_named(own) == split_named(top) or own == "images")
    }
    return [(path, (parts[0], *parts[2:]) if parts[0] in wrapped else parts) for path, parts in images]


def _splits_first(images: list[File], root: Path) -> list[File]:
    """`CLASS/test/...` is held out as `test/CLASS/...` is."""
    inside = defaultdict(list)
    for _, parts in images:
        inside[parts[0]].append(parts[1:])
    split_up = [top for top, own in inside.items() if not split_named(top) and _holds_splits(own)]
    if not split_up or any(map(split_named, inside)):
        return images
    require(
        len(split_up) == sum(any(own) for own in inside.values()),
        f"{root / split_up[0]} holds train and held-out folders, and the folders beside it do not. "
        "Give that folder as --data, or split every class alike.",
    )
    return [(path, (parts[1], parts[0], *parts[2:]) if len(parts) > 2 else parts) for path, parts in images]


def _holds_splits(paths: Iterable[tuple[str, ...]]) -> bool:
    found = {split_named(parts[0]) for parts in paths if len(parts) > 1}
    return "train" in found and bool(found & {"val", "test"})


def _has_splits(images: list[tuple[str, ...]], root: Path) -> bool:
    """Tell split folders from a class that happens to be called "train" or "test"."""
    with_classes = {split_named(parts[0]) for parts in images if len(parts) > 2}
    with_images = {split_named(parts[0]) for parts in images if len(parts) == 2}
    folders = {split_named(parts[0]) for parts in images if len(parts) > 1}
    if "train" in with_classes:
        return "train" not in with_images or None not in with_images
    require(
        not folders or None in folders,
        f"{root} has split folders, but no train folder with one folder per class inside. "
        "Add those, or list the images and their labels in a CSV manifest.",
    )
    return False
