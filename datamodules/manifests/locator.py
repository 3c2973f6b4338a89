"""The file that a manifest's cell means."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path

from datamodules.entries import split_named
from fewdistill_core.errors import require
from fewdistill_core.images.finding import is_image_name, walk_files


class Locator:
    """Finds files as Windows and macOS would, whatever the letter case and the encoding of accents.

    A name without a folder, or without a suffix, is looked for below the manifest's folder.
    """

    def __init__(self, manifest: Path, names: Sequence[str]) -> None:
        self.manifest, self.root, self.names = manifest, manifest.parent, names
        self.listing = lru_cache(maxsize=1024)(self._list)

    def __call__(self, name: str, label: str = "", split: str = "train") -> Path:
        path = self._respell(self.root / name)
        # Path.is_file raises on an overlong name.
        if os.path.isfile(path) or ("/" in name and is_image_name(path)):  # noqa: PTH113
            return path
        found = self._by_name.get(_folded(Path(name).name), [])
        if "/" in name:
            found = [file for file in found if file.parent == path.parent]
        elif self._homes:  # a held-out row is then no file of test/ that happens to have its name
            found, label, split = [file for file in found if file.parent in self._homes], "", "train"
        for is_likelier in (
            lambda folder: _folded(folder) == _folded(self.manifest.stem),
            lambda folder: folder == label,
            lambda folder: split_named(folder) == split,
            lambda folder: _folded(folder) == "images",
        ):
            found = [f for f in found if any(map(is_likelier, f.relative_to(self.root).parts[:-1]))] or found
        require(
            len(found) < 2,
            f"In {self.manifest}, {name!r} could be {' or '.join(map(str, found[:2]))}. Give its path.",
        )
        return found[0] if found else path

    @cached_property
    def _homes(self) -> set[Path]:
        """The folders that hold a file for every row."""
        if len(set(self.names)) < len(self.names):
            return set()
        return set.intersection(
            *({file.parent for file in self._by_name.get(_folded(n), [])} for n in self.names)
        )

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        files = defaultdict(list)
        for path in filter(is_image_name, walk_files(self.root)):
            for name in (path.name, path.stem):
                files[_folded(name)].append(path)
        return files

    def _respell(self, path: Path) -> Path:
        if os.path.exists(path) or path.parent == path:  # noqa: PTH110
            return path
        parent = self._respell(path.parent)
        matches = self.listing(parent).get(_folded(path.name), [])
        return parent / (matches[0] if len(matches) == 1 else path.name)

    @staticmethod
    def _list(folder: Path) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for child in folder.iterdir() if os.path.isdir(folder) else ():  # noqa: PTH112
            names.setdefault(_folded(child.name), []).append(child.name)
        return names


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
