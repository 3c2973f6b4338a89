"""One labelled image, before it is decoded."""

import re
import unicodedata
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from fewdistill_core.images import Decoded, prepare_image, read_image

SPLITS = ("train", "val", "test")
SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


@dataclass(slots=True)
class Entry:
    name: str  # what messages and reports call it; relative to the data's folder
    label: str
    split: str  # one of SPLITS
    image: Path | np.ndarray  # a file, or 8-bit pixels
    columns: Mapping[str, str] = field(default_factory=dict)  # further labels, for teachers with several tasks

    def decode(self, size: int, bit_depth: int | None) -> Decoded:
        if isinstance(self.image, Path):
            return read_image(self.image, size, bit_depth)
        return prepare_image(Image.fromarray(self.image), size)

    def short_side(self) -> int:
        """In pixels, of an image that is known to be readable."""
        if not isinstance(self.image, Path):
            return min(self.image.shape[:2])
        with Image.open(self.image) as image:
            return min(image.size)

    def stamp(self) -> str:
        """Changes when the image does, and costs no decoding."""
        if not isinstance(self.image, Path):
            return str(zlib.crc32(self.image.tobytes()))
        try:
            status = self.image.stat()
        except OSError:
            return "missing"
        return f"{status.st_size}:{status.st_mtime_ns}"


def split_named(folder: str) -> str | None:
    """The split that a folder's name means, as `Train`, `test_set` and `seg_train` do."""
    return SPLIT_NAMES.get(re.sub(r"^seg_|[ _-]?(set|data|images)$", "", folder.casefold()))


def clean_label(text: str) -> str:
    """macOS stores accents apart from their letters, and typing leaves spaces at the ends."""
    return unicodedata.normalize("NFC", text).strip()
