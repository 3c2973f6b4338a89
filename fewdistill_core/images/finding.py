"""Finding the image files below a folder."""

import os
from collections.abc import Iterator
from pathlib import Path

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
    | {".avif", ".heic", ".heif", ".hif", ".jp2", ".pbm", ".pgm", ".ppm", ".pnm"}
)
_LITTER = frozenset({"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "__pycache__", "icon\r"})


def walk_files(folder: Path, _ancestors: frozenset[str] = frozenset()) -> Iterator[Path]:
    """Without hidden files and systems' litter. Symbolic links are followed, except back to an ancestor."""
    here = folder.resolve()
    if str(here) in _ancestors:
        return
    ancestors = _ancestors | {str(here), *map(str, () if _ancestors else here.parents)}
    with os.scandir(folder) as entries:
        visible = [e for e in entries if not e.name.startswith(".") and e.name.lower() not in _LITTER]
    for entry in sorted(visible, key=lambda entry: entry.name):
        if entry.is_dir():
            yield from walk_files(folder / entry.name, ancestors)
        else:
            yield folder / entry.name


def is_image_name(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES
