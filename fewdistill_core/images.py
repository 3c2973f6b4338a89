"""Finding image files and turning them into upright 8-bit RGB squares, for training and prediction alike."""

import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pillow_heif
from PIL import Image, ImageOps, UnidentifiedImageError

from fewdistill_core.errors import FewdistillError

MAX_IMAGE_SIZE = 2048  # of a network's input
MAX_PIXELS = 210_000_000  # above a 200-megapixel phone photo
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
    | {".avif", ".heic", ".heif", ".hif", ".jp2", ".pbm", ".pgm", ".ppm", ".pnm"}
)
# Named so that a file with an image's suffix cannot reach a decoder that runs other programs (EPS).
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "HEIF", "JPEG2000", "PPM")
_LITTER = frozenset({"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "__pycache__", "icon\r"})
_COMMON_BIT_DEPTHS = (8, 12, 16)

pillow_heif.register_heif_opener()
Image.MAX_IMAGE_PIXELS = MAX_PIXELS


class UnreadableImage(FewdistillError):
    """A file that cannot be used as an image."""


class Decoded(NamedTuple):
    pixels: np.ndarray  # (size, size, 3) uint8
    bit_depth: int | None  # what a file of more than 8 bits per value was taken to hold
    checksum: int  # of a grid of the picture's own pixels, so the same at every size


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


def read_image(path: Path, size: int, bit_depth: int | None = None) -> Decoded:
    """Decode a file, or raise `UnreadableImage` with its name and the cause."""
    try:
        if not path.is_file():
            raise ValueError("no such file")
        with Image.open(path, formats=_FORMATS) as image:
            return prepare_image(image, size, bit_depth)
    except UnidentifiedImageError as error:
        raise UnreadableImage(f"{path}: not an image in a supported format") from error
    except Image.DecompressionBombError as error:
        raise UnreadableImage(f"{path}: over the limit of {MAX_PIXELS:,} pixels; shrink it") from error
    except Exception as error:  # decoders raise many types on corrupt input
        raise UnreadableImage(f"{path}: {error}") from error


def prepare_image(image: Image.Image, size: int, bit_depth: int | None = None) -> Decoded:
    """Rotate by EXIF, reduce to 8-bit RGB on white, and shrink the central square to `size`.

    Deep greyscale is read at `bit_depth`, or else at the first of 8, 12 and 16 bits that holds its values.
    """
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError(f"{image.width}x{image.height} is over {MAX_PIXELS:,} pixels")
    deep_colour = any(";16" in str(tile.args) for tile in getattr(image, "tile", ()))
    image = ImageOps.exif_transpose(image)
    found_depth = None
    if image.mode.startswith(("I", "F")):
        image, found_depth = _to_eight_bits(image, bit_depth or 8)
    elif deep_colour and 0 < np.asarray(image.convert("RGB")).max() < 16:
        raise ValueError(
            "12-bit values with colour or alpha would be read as black; save it with 8 or 16 full bits"
        )
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    square = ImageOps.fit(image, (size, size), Image.Resampling.BICUBIC)
    checksum = zlib.crc32(image.resize((32, 32), Image.Resampling.NEAREST).tobytes())
    return Decoded(np.array(square), found_depth, checksum)


def _to_eight_bits(image: Image.Image, least_depth: int) -> tuple[Image.Image, int | None]:
    values = np.asarray(image, dtype=np.float32)
    low, high = float(values.min()), float(values.max())
    if not 0 <= low <= high < 2**16:
        raise ValueError(f"its values run from {low:g} to {high:g}; rescale them to between 0 and 65535")
    depth = None
    if image.mode != "F" or high > 1:
        depth = next(d for d in (least_depth, *_COMMON_BIT_DEPTHS) if d >= least_depth and high < 2**d)
    grey = np.rint(values * (255 / (2**depth - 1 if depth else 1))).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey), depth
