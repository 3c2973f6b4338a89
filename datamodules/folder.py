"""A folder of class folders, with or without split folders above them."""

from collections import defaultdict
from pathlib import Path

from datamodules.base import ImageDataModule
from datamodules.entries import Entry, clean_label, split_named
from fewdistill_core.errors import bullets, require
from fewdistill_core.images import is_image_name, walk_files

_UNLABELLED = ("unlabelled", "unlabeled")


class FolderDataModule(ImageDataModule):
    """Images in `CLASS/...` or in `train/CLASS/...`, `val/CLASS/...` and `test/CLASS/...`."""

    def list_images(self) -> list[Entry]:
        root = Path(str(self.source)).expanduser()
        require(root.is_dir(), f"There is no folder {root}.")
        depth = len(root.parts)
        files = [(path, path.parts[depth:]) for path in walk_files(root)]
        images = [(path, parts) for path, parts in files if is_image_name(path)]
        images = [(path, parts) for path, parts in images if parts[0].casefold() not in _UNLABELLED]
        require(images, f"{root} holds no images. Give a folder that holds one folder of images per class.")
        has_splits = _has_splits([parts for _, parts in images], root)
        self._check_top_level([parts for _, parts in images], has_splits, root)
        entries, unplaced = [], []
        for path, parts in images:
            split = split_named(parts[0]) if has_splits else "train"
            if split and len(parts) > 1 + has_splits:
                entries.append(Entry("/".join(parts), clean_label(parts[has_splits]), split, path))
            else:
                unplaced.append("/".join(parts))
        if unplaced:
            self.notes.append(f"These images are in no class folder and are left out:{bullets(unplaced, 3)}")
        if others := ["/".join(parts) for path, parts in files if len(parts) > 1 and not is_image_name(path)]:
            self.notes.append(
                f"These files are not in a known image format and are left out:{bullets(others, 3)}"
            )
        return entries

    def _check_top_level(self, images: list[tuple[str, ...]], has_splits: bool, root: Path) -> None:
        """Top folders with the same sub-folders may be splits, or classes; the names do not always tell."""
        inside = defaultdict(set)
        for parts in images:
            if len(parts) > 2:
                inside[parts[0]].add(parts[1])
        if len(inside) < 2 or len(shared := set.intersection(*inside.values())) < 2:
            return
        likeness = f"The folders {_some(set(inside))} all hold the sub-folders {_some(shared)}"
        if not has_splits:
            self.notes.append(
                f"{likeness}, and are taken for the classes. If they are splits, call them train, val and test."
            )
        require(
            not has_splits or len({split_named(name) for name in inside} - {None}) > 1,
            f"{likeness}, so they could be splits or classes. In {root}, call splits train, val and test, "
            "or give the class called train another name.",
        )


def _some(names: set[str]) -> str:
    return ", ".join(sorted(names)[:3]) + " and more" * (len(names) > 3)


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
