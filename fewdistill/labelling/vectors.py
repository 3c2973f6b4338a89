"""Embedding the page's pictures one batch after another, into a cache that a run reads too."""

import time
from collections.abc import Generator, Sequence
from pathlib import Path

import numpy as np
import torch

from datamodules import Entry
from datamodules.store import read_entry
from fewdistill.planning.students import usual_networks
from fewdistill.settings.devices import placement
from fewdistill_core.batches import NO_LABEL, to_images
from fewdistill_core.features.embeddings import Embeddings
from fewdistill_core.features.extraction import Embedder, Features
from fewdistill_core.features.shelf import Shelf
from fewdistill_core.images.near_copies import near_copies
from fewdistill_core.images.reading import Reader
from fewdistill_core.images.sizes import sides
from fewdistill_core.networks import Network, build_network, freeze
from fewdistill_core.sources.source import fingerprint

_BATCH = 4
_SAVED_EVERY = 20  # seconds
_FIRST_SEARCH = 64  # pictures, and then whenever their number has doubled


class Vectors:
    """Tensors by picture. Another thread may read the rows that are `is_embedded`."""

    def __init__(self, count: int) -> None:
        self.networks: list[Features] = []
        self.is_embedded = torch.zeros(count, dtype=torch.bool)
        self.copies = torch.arange(count)  # pictures with one number are copies
        self.unreadable: dict[int, str] = {}

    def embed(
        self, entries: Sequence[Entry], order: Sequence[int], reader: Reader, cache: Path
    ) -> Generator[None, None, None]:
        """It yields after each batch, and saves what it has when it is closed."""
        shelved = [
            _Shelved(freeze(build_network(spec, pretrained=True)), reader, cache) for spec in usual_networks()
        ]
        widths = [each.network.widths for each in shelved]
        self.networks = [Features(torch.zeros(len(entries), sum(depths)).half(), depths) for depths in widths]
        sizes, saved_at, searched = [sides(each.network.image_size) for each in shelved], time.monotonic(), 0
        thumbnails: dict[int, np.ndarray] = {}
        try:
            for start in range(0, len(order), _BATCH):
                outcomes = {
                    row: read_entry(entries[row], sizes, reader, True) for row in order[start : start + _BATCH]
                }
                self.unreadable |= {row: cause for row, cause in outcomes.items() if isinstance(cause, str)}
                read = {row: outcome for row, outcome in outcomes.items() if not isinstance(outcome, str)}
                for number, each in enumerate(shelved if read else ()):
                    pixels = {digest: framed[number] for framed, digest, *_ in read.values()}
                    self.networks[number].vectors[list(read)] = each.vectors(
                        pixels, [r[1] for r in read.values()]
                    )
                thumbnails |= {row: outcome[0][-1] for row, outcome in read.items()}
                self.is_embedded[list(read)] = True
                if len(thumbnails) >= max(_FIRST_SEARCH, 2 * searched) or start + _BATCH >= len(order):
                    searched = self._find_copies(thumbnails)
                if time.monotonic() - saved_at > _SAVED_EVERY:
                    saved_at = max(each.save() for each in shelved)
                yield
        finally:
            for each in shelved:
                each.save()

    def _find_copies(self, thumbnails: dict[int, np.ndarray]) -> int:
        if rows := list(thumbnails):
            sets = near_copies(np.stack([*thumbnails.values()]), np.full(len(rows), NO_LABEL))
            self.copies[rows] = torch.tensor(rows)[np.unique(sets, return_index=True)[1][sets]]
        return len(rows)


class _Shelved:
    def __init__(self, network: Network, reader: Reader, cache: Path) -> None:
        self.network, self._unsaved = network, list[Embeddings]()
        weights, self._embedder = fingerprint(network), Embedder(network, *placement({}), int8=True)
        self._shelf = Shelf(weights, self._embedder.is_int8, reader, network.image_size, [cache], cache)
        self._known = {
            n: v for part in self._shelf.parts for n, v in zip(part.names, part.vectors, strict=True)
        }

    def vectors(self, pixels: dict[str, np.ndarray], digests: list[str]) -> torch.Tensor:
        if missing := [digest for digest in pixels if digest not in self._known]:
            images = to_images(torch.from_numpy(np.stack([pixels[digest] for digest in missing])))
            vectors, widths = self._embedder.features([images])
            self._unsaved.append(Embeddings(missing, vectors.half(), widths))
            self._known |= zip(missing, self._unsaved[-1].vectors, strict=True)
        return torch.stack([self._known[digest] for digest in digests])

    def save(self) -> float:
        self._shelf.add(self._unsaved)
        self._unsaved = []
        return time.monotonic()
