"""Finding the image files below a folder."""

import os
from collections.abc import Iterator
from pathlib import Path

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
    | {".avif", ".heic", ".heif", ".hif", ".jp2", ".pbm", ".pgm", ".ppm", ".pnm"}
)
_LITTER = frozenset({"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "__pycache__", "icon\r"})


def visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    """A folder's entries by name, without hidden files and the litter that systems leave."""
    with os.scandir(folder) as entries:
        kept = [e for e in entries if not e.name.startswith(".") and e.name.lower() not in _LITTER]
    return sorted(kept, key=lambda entry: entry.name)


def walk_files(folder: Path, _ancestors: frozenset[str] = frozenset()) -> Iterator[Path]:
    """Every visible file below a folder. Symbolic links are followed, except back to an ancestor."""
    here = folder.resolve()
    if str(here) in _ancestors:
        return
    ancestors = _ancestors | {str(here), *map(str, () if _ancestors else here.parents)}
    for entry in visible_entries(folder):
        if entry.is_dir():
            yield from walk_files(folder / entry.name, ancestors)
        else:
            yield folder / entry.name


def is_image_name(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES
