"""The accuracy benchmark's datasets, as folders of links into the unpacked data."""

import random
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from datamodules.detect import datamodule_for
from fewdistill.settings.overrides import Settings


@dataclass(frozen=True)
class Row:
    name: str
    dataset: str
    per_class: int | None
    image_size: int
    target: float | None  # percent
    validation: int  # training images per class that stand in for the test images while tuning
    classes: int | None = None
    unlabelled: bool = False  # the images set aside or, with none, the dataset's own folder
    set_aside: int = 0  # training images per class that never get a label
    needs_gpu: bool = False

    def settings(self, root: Path, out: Path, tuning: bool) -> Settings:
        folder = out / self.name / ("tuning_images" if tuning else "images")
        self._link(root / self.dataset, folder, tuning)
        unlabelled = (folder if self.set_aside else root / self.dataset) / "unlabelled"
        return {
            "data": {
                "source": str(folder),
                "unlabelled": str(unlabelled) if self.unlabelled else None,
                "per_class": self.per_class,
                "image_size": self.image_size,
            }
        }

    def _link(self, source: Path, folder: Path, tuning: bool) -> None:
        files: dict[str, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
        for entry in datamodule_for(str(source))(str(source)).list_images():
            assert isinstance(entry.image, Path)
            files[entry.label][entry.split].append(entry.image.resolve())
        for label in sorted(files)[: self.classes]:
            train, test = sorted(files[label]["train"]), files[label]["test"]
            random.Random(0).shuffle(train)  # CIFAR-10's file names are sorted by kind
            unlabelled, train = train[: self.set_aside], train[self.set_aside :]
            if tuning:
                test, train = train[: self.validation], train[self.validation :]
            for split, images in {"train": train, "test": test, "unlabelled": unlabelled}.items():
                for image in images:
                    link = folder / split / label / image.name
                    link.parent.mkdir(parents=True, exist_ok=True)
                    with suppress(FileExistsError):  # from an earlier run, or one beside this
                        link.symlink_to(image)


ROWS = {
    row.name: row
    for row in [
        Row("cifar", "cifar10", 100, 64, 83, validation=200, set_aside=400),
        Row("cifar_unlabelled", "cifar10", 100, 64, 88, validation=200, set_aside=400, unlabelled=True),
        Row("eurosat_unlabelled", "eurosat", 10, 64, 85, validation=30, unlabelled=True),
        Row("eurosat", "eurosat", 20, 64, None, validation=30),
        Row("cub", "CUB_200_2011", None, 112, 84, validation=10, classes=20),
        Row("cub_60", "CUB_200_2011", None, 128, None, validation=10, classes=60, needs_gpu=True),
    ]
}
