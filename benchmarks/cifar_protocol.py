"""The CIFAR-10 setting that the accuracy benchmarks share."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import fewdistill
from fewdistill.overrides import normalise
from fewdistill.pipeline import check, train_jobs
from fewdistill.run_folder import Run
from fewdistill_core.images import visible_entries

VALIDATION_PER_CLASS = 100
SETTINGS = {
    "recipe": "quick",
    "data.per_class": 100,
    "data.min_crop": 0.5,
    "teachers": 5,
    "teacher.backbone": "resnet18",
    "teacher.pretrained": True,
    "teacher.lr": 1e-3,
    "teacher.steps": 310,
    "merger.steps": 60,
    "meta_distiller.backbone": "resnet18",
    "meta_distiller.optimizer": "sgd",
    "meta_distiller.lr": 0.1,
    "meta_distiller.weight_decay": 1e-4,
    "meta_distiller.steps": 930,
    "meta_distiller.pairs": "same",
    "meta_distiller.beta": 4.0,
    "meta_distiller.views": 16,
    "trainer.check_val_every_n_epoch": 10_000,  # every student keeps its last weights
}


def with_validation(cifar: Path, out: Path) -> Path:
    """Link the data into `out`, with some training images of each class set aside to choose settings on."""
    data = out / "data"
    if not (data / "test").exists():
        for label in visible_entries(cifar / "train"):
            for number, image in enumerate(visible_entries(Path(label.path))):
                link = data / ("val" if number < VALIDATION_PER_CLASS else "train") / label.name / image.name
                link.parent.mkdir(parents=True, exist_ok=True)
                link.unlink(missing_ok=True)
                link.symlink_to(Path(image.path).resolve())
        (data / "test").symlink_to((cifar / "test").resolve())
    return data


def student_metrics(
    cifar: Path, out: Path, seed: int, image_size: int = 64, **changes: Any
) -> dict[str, float]:
    """Train a student that differs from SETTINGS by `changes`. A seed's students share its teachers."""
    own = {"data": str(with_validation(cifar, out)), "seed": seed, "image_size": image_size}
    base = Run.resolve(out / f"{image_size}px_seed{seed}", normalise(SETTINGS | own))
    base.save(check(base))
    if changes.get("beta") != 0:
        train_jobs(base, base.jobs[:-1])
    name = "_".join([base.folder.name, *(f"{key}={value}" for key, value in sorted(changes.items()))])
    settings = {"reuse": str(base.folder), "meta_distiller": changes}
    return fewdistill.run(out=out / name, settings=settings).metrics["student"]


def arguments(description: str | None) -> Namespace:
    parser = ArgumentParser(description=description)
    parser.add_argument("--cifar", type=Path, required=True, help="CIFAR-10 as train/ and test/ folders")
    parser.add_argument("--out", type=Path, default=Path("runs/cifar"), help="finished work here is reused")
    return parser.parse_args()
