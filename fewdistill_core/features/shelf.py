"""Vectors that jobs leave in caches as they go, so that no image is embedded twice."""

import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError

from fewdistill_core.artifacts import serialise
from fewdistill_core.features.embeddings import Embeddings
from fewdistill_core.files import digest_of, write_bytes
from fewdistill_core.images.reading import Reader
from fewdistill_core.images.sizes import Size


def cache_beside(label_file: Path) -> Path:
    """Where the labelling page keeps what it has worked out, and a run looks for it."""
    return label_file.with_name(f".{label_file.name}.cache")


class Shelf:
    """One network's vectors of images that were read in one way. Those in float also serve for int8's."""

    def __init__(
        self, fingerprint: str, is_int8: bool, reader: Reader, size: Size, caches: Sequence[Path], written: Path
    ) -> None:
        in_float = digest_of(fingerprint, asdict(reader), size)
        self.key, self.parts = in_float + "-int8" * is_int8, list[Embeddings]()
        self.usable_keys = {in_float, self.key}
        self._written = written
        for file in (file for cache in caches for file in self.files_in(cache)):
            with suppress(SafetensorError, OSError):  # what is damaged is made again
                self.parts.append(Embeddings.from_tensors(safetensors.torch.load(file.read_bytes())))

    def files_in(self, cache: Path) -> list[Path]:
        return sorted(
            file for key in self.usable_keys for file in cache.glob(f"embeddings-{key}/*.safetensors")
        )

    def add(self, batches: Sequence[Embeddings]) -> None:
        if batches:
            self.parts.append(Embeddings.joined(batches))
            file = self._written / f"embeddings-{self.key}" / f"{uuid.uuid4().hex}.safetensors"
            write_bytes(file, serialise(self.parts[-1].tensors()))
