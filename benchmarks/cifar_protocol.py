"""The CIFAR-10 setting that the accuracy benchmarks share."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from fewdistill.comparison import compare
from fewdistill.comparison_plan import Plan
from fewdistill.overrides import merged, normalise, read_config
from fewdistill.scoreboard import trial_folder
from fewdistill_core.files import read_json
from fewdistill_core.images import visible_entries

VALIDATION_PER_CLASS = 100
SETTINGS = normalise(read_config(str(Path(__file__).with_name("cifar10.yaml"))))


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


def run_method(cifar: Path, out: Path, seed: int, method: str, **changes: Any) -> Path:
    """Enter one method, with `changes` to its student, in the comparison under `out`. Return its folder."""
    changes = {key: value for key, value in changes.items() if SETTINGS["meta_distiller"].get(key) != value}
    name = "_".join([method, *(f"{key}_{value}" for key, value in sorted(changes.items()))])
    own = {"data": str(with_validation(cifar, out)), "seed": seed, "methods": [name], "report": False}
    variants = {name: {"method": method, "meta_distiller": changes}} if changes else {}
    plan = Plan.resolve(out / "comparison", merged(SETTINGS, normalise(own), {"variants": variants}))
    compare(plan)
    return trial_folder(plan.folder, plan.sizes[0], seed) / name


def student_metrics(cifar: Path, out: Path, seed: int, method: str, **changes: Any) -> dict[str, float]:
    return read_json(run_method(cifar, out, seed, method, **changes) / "metrics.json")["student"]


def arguments(description: str | None) -> Namespace:
    parser = ArgumentParser(description=description)
    parser.add_argument("--cifar", type=Path, required=True, help="CIFAR-10 as train/ and test/ folders")
    parser.add_argument("--out", type=Path, default=Path("runs/cifar"), help="finished work here is reused")
    return parser.parse_args()
