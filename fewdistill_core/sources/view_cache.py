"""A source's outputs on seeded views of the training images, recorded once and memory-mapped."""

import logging
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fewdistill_core.batches import on_device
from fewdistill_core.files import atomic_write, claim, remove_partial_files
from fewdistill_core.sources.source import Source, Targets

log = logging.getLogger("fewdistill")


class ViewCache:
    """One file per view, and in it one row of two-byte floats per image: its logits, embedding and maps."""

    def __init__(self, folder: Path, source: Source, images: int, dtype: torch.dtype) -> None:
        self.folder = folder
        self.source = source
        self.dtype = torch.bfloat16 if dtype == torch.bfloat16 else torch.float16
        self.widths = [*source.target_widths, *(math.prod(shape) for shape in source.shapes)]
        self.view_bytes = 2 * images * sum(self.widths)
        self.views: dict[int, np.ndarray] = {}

    @classmethod
    def among(
        cls, folders: Sequence[Path], name: str, source: Source, images: int, dtype: torch.dtype, views: int
    ) -> "ViewCache":
        """The record in the first folder that has all these views, or else in the first that can be written."""
        places = [cls(folder / name, source, images, dtype) for folder in folders]
        complete = (cache for cache in places if all(map(cache.is_recorded, range(views))))
        writable = (cache for cache in places if os.access(cache.folder.parent, os.W_OK))
        return next(complete, None) or next(writable, places[-1])

    def is_recorded(self, view: int) -> bool:
        path = self._path(view)
        return path.is_file() and path.stat().st_size == self.view_bytes

    def open(self, view: int, batches: Iterable[Tensor]) -> None:
        """Make a view readable, recording it from `batches` unless another job has."""
        path = self._path(view)
        if not self.is_recorded(view):
            self.folder.mkdir(parents=True, exist_ok=True)
            with claim(self.folder / f".{path.name}.lock"):
                if not self.is_recorded(view):
                    self._record(path, batches)
        self.views[view] = np.memmap(path, np.int16, "r").reshape(-1, sum(self.widths))

    def read(self, view: int, indices: np.ndarray, device: torch.device) -> Targets:
        rows = on_device(self.views[view][indices], device).view(self.dtype)
        logits, embedding, *flat_maps = rows.split(self.widths, 1)
        maps = [
            flat.reshape(-1, shape.height, shape.width, shape.channels).contiguous().permute(0, 3, 1, 2)
            for flat, shape in zip(flat_maps, self.source.shapes, strict=True)
        ]
        return Targets(logits if logits.numel() else None, embedding if embedding.numel() else None, maps)

    @torch.no_grad()
    def _record(self, path: Path, batches: Iterable[Tensor]) -> None:
        if path.exists():
            log.warning("%s is truncated; recording it again.", path)
        remove_partial_files(self.folder, path.name)
        with atomic_write(path) as stream:
            for images in batches:
                targets = self.source(images)
                columns = [
                    targets.logits,
                    targets.embedding,
                    *(m.movedim(1, 3).flatten(1) for m in targets.maps),
                ]
                rows = torch.cat([column.to(self.dtype) for column in columns if column is not None], 1)
                stream.write(rows.view(torch.int16).cpu().numpy().data)

    def _path(self, view: int) -> Path:
        return self.folder / f"view-{view:04}.bin"
