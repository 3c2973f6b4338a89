"""Images decoded and shrunk once, into a memory-mapped file of bytes."""

import hashlib
import logging
import os
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

from datamodules.entries import Entry
from fewdistill_core.errors import FewdistillError
from fewdistill_core.files import atomic_write, claim, read_json, remove_partial_files, write_json
from fewdistill_core.images import Decoded, UnreadableImage

log = logging.getLogger("fewdistill")
_CHUNK = 256
_DECODERS = 8


@dataclass(slots=True)
class Stored:
    entry: Entry
    row: int
    digest: str  # of the shrunk pixels, so it recognises a copy in another format
    bit_depth: int | None
    checksum: int


@dataclass
class ImageStore:
    pixels: np.ndarray  # (rows, size, size, 3) uint8
    images: list[Stored]
    unreadable: list[str]

    @classmethod
    def decode(
        cls, queues: Sequence[tuple[list[Entry], int]], size: int, bit_depth: int | None
    ) -> "ImageStore":
        """Decode into a nameless temporary file, so that bad input leaves nothing behind."""

        def attempt(entry: Entry) -> Decoded | UnreadableImage:
            try:
                return entry.decode(size, bit_depth)
            except UnreadableImage as error:
                return error

        images: list[Stored] = []
        unreadable = []
        progress = tqdm(
            desc="reading images", total=sum(n for _, n in queues), delay=2, leave=False, disable=None
        )
        workers = min(_DECODERS, os.cpu_count() or 1)
        try:
            with tempfile.TemporaryFile() as scratch, ThreadPoolExecutor(workers) as pool, progress:
                for queue, wanted in queues:
                    goal, start = len(images) + wanted, 0
                    while chunk := queue[start : start + min(_CHUNK, goal - len(images))]:
                        start += len(chunk)
                        for entry, decoded in zip(chunk, pool.map(attempt, chunk), strict=True):
                            if isinstance(decoded, UnreadableImage):
                                unreadable.append(str(decoded))
                                continue
                            scratch.write(decoded.pixels.data)
                            digest = hashlib.sha256(decoded.pixels.data).hexdigest()[:24]
                            images.append(
                                Stored(entry, len(images), digest, decoded.bit_depth, decoded.checksum)
                            )
                        progress.update(len(chunk))
                scratch.flush()
                shape = (len(images), size, size, 3)
                pixels = np.memmap(scratch, np.uint8, "r", shape=shape) if images else np.empty(shape, np.uint8)
        except OSError as error:
            raise FewdistillError(
                f"Cannot keep the decoded images in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with more room."
            ) from error
        return cls(pixels, images, unreadable)

    @classmethod
    def load(cls, folder: Path, entries: Sequence[Entry], size: int) -> "ImageStore | None":
        """What `save` left, or None where that is absent or damaged."""
        pixel_file, index_file = folder / "pixels.bin", folder / "index.json"
        if not index_file.is_file():
            return None
        try:
            index = read_json(index_file)
        except FewdistillError:
            log.warning("%s is damaged; reading the images again.", index_file)
            return None
        shape = (len(index["images"]), size, size, 3)
        if not pixel_file.is_file() or pixel_file.stat().st_size != np.prod(shape):
            log.warning("%s is truncated; reading the images again.", pixel_file)
            return None
        images = [Stored(entries[at], row, *rest) for row, (at, *rest) in enumerate(index["images"])]
        return cls(np.memmap(pixel_file, np.uint8, "r", shape=shape), images, index["unreadable"])

    def save(self, folder: Path, entries: Sequence[Entry]) -> None:
        positions = {id(entry): position for position, entry in enumerate(entries)}
        listed = [(positions[id(i.entry)], i.digest, i.bit_depth, i.checksum) for i in self.images]
        folder.mkdir(parents=True, exist_ok=True)
        with claim(folder / ".lock"):
            remove_partial_files(folder)
            with atomic_write(folder / "pixels.bin") as stream:
                for start in range(0, len(self.pixels), _CHUNK):
                    stream.write(self.pixels[start : start + _CHUNK].data)
            write_json(folder / "index.json", {"images": listed, "unreadable": self.unreadable})
