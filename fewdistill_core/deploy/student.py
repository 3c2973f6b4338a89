"""A trained student, ready to predict. It needs its own folder and nothing else."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from fewdistill_core.artifacts import Artifact, is_finished
from fewdistill_core.batches import to_images
from fewdistill_core.errors import require
from fewdistill_core.images.augment import centre_of
from fewdistill_core.images.finding import is_image_name, walk_files
from fewdistill_core.images.reading import Reader, UnreadableImage

ImageInput = str | os.PathLike[str] | Image.Image
_BATCH = 32
_DECODERS = 4


@dataclass(frozen=True)
class Prediction:
    """`top` holds (label, confidence), the likeliest first. `path` is None for an image given in memory."""

    path: Path | None
    top: tuple[tuple[str, float], ...]

    @property
    def label(self) -> str:
        return self.top[0][0]

    @property
    def confidence(self) -> float:
        return self.top[0][1]


class Student(nn.Module):
    """Maps (B, 3, size, size) RGB values from 0 to 1 to calibrated class probabilities."""

    def __init__(self, artifact: Artifact) -> None:
        super().__init__()
        self.manifest = artifact.manifest
        self.network = artifact.network()
        self.classes: list[str] = self.manifest["classes"]
        self.image_size: int = self.manifest["preprocessing"]["image_size"]
        self.centre_crop: float = self.manifest["preprocessing"]["centre_crop"]
        self.reader = Reader(**{key.name: self.manifest["preprocessing"][key.name] for key in fields(Reader)})
        self.temperature: float = self.manifest["temperature"]
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        return (self.network.classify(centre_of(images, self.centre_crop)) / self.temperature).softmax(1)

    def predict(
        self,
        images: ImageInput | Iterable[ImageInput],
        top_k: int = 1,
        on_unreadable: Callable[[UnreadableImage], None] | None = None,
    ) -> Iterator[Prediction]:
        """Classify files, folder trees or Pillow images, a batch at a time.

        An unreadable file raises, unless `on_unreadable` is there to be told of it.
        """
        require(top_k >= 1, f"top_k is {top_k}; it must be 1 or more.")
        inputs = _expand([images] if isinstance(images, str | os.PathLike | Image.Image) else images)
        with ThreadPoolExecutor(_DECODERS) as pool:
            while chunk := list(islice(inputs, _BATCH)):
                paths, pixels = [], []
                for image, decoding in [(image, pool.submit(self.pixels, image)) for image in chunk]:
                    try:
                        pixels.append(decoding.result())
                        paths.append(image if isinstance(image, Path) else None)
                    except UnreadableImage as error:
                        if on_unreadable is None:
                            raise
                        on_unreadable(error)
                if pixels:
                    yield from map(Prediction, paths, self._rank(np.stack(pixels), top_k))

    def pixels(self, image: str | os.PathLike[str] | Image.Image) -> np.ndarray:
        """(size, size, 3) bytes: the image as the student and its exports take it, before dividing by 255."""
        return self.reader.pixels(image if isinstance(image, Image.Image) else Path(image), self.image_size)

    @torch.inference_mode()
    def _rank(self, pixels: np.ndarray, top_k: int) -> list[tuple[tuple[str, float], ...]]:
        probabilities = self(to_images(torch.from_numpy(pixels).to(self.network.mean.device)))
        best = probabilities.topk(min(top_k, len(self.classes)))
        return [
            tuple((self.classes[index], value) for index, value in zip(indices, values, strict=True))
            for indices, values in zip(best.indices.tolist(), best.values.tolist(), strict=True)
        ]


def load_student(folder: str | os.PathLike[str]) -> Student:
    """Load from a run's folder, or from its `student` folder wherever that has been copied."""
    path = Path(folder).expanduser()
    require(path.is_dir(), f"There is no folder {path}. Give a run's folder or its student folder.")
    path = path if is_finished(path) else path / "student"
    require(is_finished(path), f"{folder} holds no finished student. Train one with `fewdistill run`.")
    return Student(Artifact.open(path, "student"))


def _expand(inputs: Iterable[ImageInput]) -> Iterator[Path | Image.Image]:
    for image in inputs:
        if isinstance(image, Image.Image):
            yield image
        elif (path := Path(image).expanduser()).is_dir():
            yield from filter(is_image_name, walk_files(path))
        else:
            yield path
