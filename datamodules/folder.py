"""A folder of class folders, with or without split folders above them."""

from pathlib import Path

from datamodules.base import ImageDataModule
from datamodules.entries import SPLIT_NAMES, Entry, clean_label
from fewdistill_core.errors import bullets, require
from fewdistill_core.images import is_image_name, walk_files


class FolderDataModule(ImageDataModule):
    """Images in `CLASS/...` or in `train/CLASS/...`, `val/CLASS/...` and `test/CLASS/...`."""

    def list_images(self) -> list[Entry]:
        root = Path(str(self.source)).expanduser()
        require(root.is_dir(), f"There is no folder {root}.")
        depth = len(root.parts)
        files = [(path, path.parts[depth:]) for path in walk_files(root)]
        images = [(path, parts) for path, parts in files if is_image_name(path)]
        require(images, f"{root} holds no images. Give a folder that holds one folder of images per class.")
        has_splits = _has_splits([parts for _, parts in images], root)
        entries, unplaced = [], []
        for path, parts in images:
            split = SPLIT_NAMES.get(parts[0].casefold()) if has_splits else "train"
            if split and len(parts) > 1 + has_splits:
                entries.append(Entry("/".join(parts), clean_label(parts[has_splits]), split, path))
            elif parts[0].casefold() not in ("unlabelled", "unlabeled"):
                unplaced.append("/".join(parts))
        if unplaced:
            self.notes.append(f"These images are in no class folder and are left out:{bullets(unplaced, 3)}")
        if others := ["/".join(parts) for path, parts in files if len(parts) > 1 and not is_image_name(path)]:
            self.notes.append(
                f"These files are not in a known image format and are left out:{bullets(others, 3)}"
            )
        return entries


def _has_splits(images: list[tuple[str, ...]], root: Path) -> bool:
    """Tell split folders from a class that happens to be called "train" or "test"."""
    with_classes = {SPLIT_NAMES.get(parts[0].casefold()) for parts in images if len(parts) > 2}
    with_images = {SPLIT_NAMES.get(parts[0].casefold()) for parts in images if len(parts) == 2}
    folders = {SPLIT_NAMES.get(parts[0].casefold()) for parts in images if len(parts) > 1}
    if "train" in with_classes:
        return "train" not in with_images or None not in with_images
    require(
        not folders or None in folders,
        f"{root} has split folders, but no train folder with one folder per class inside. "
        "Add those, or list the images and their labels in a CSV manifest.",
    )
    return False
