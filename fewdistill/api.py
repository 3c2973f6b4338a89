"""`fewdistill run` as a function."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fewdistill.runs.folder import Run
from fewdistill.runs.results import Result
from fewdistill.settings.overrides import merged, normalise, read_config
from fewdistill.training.pipeline import train

PathLike = str | os.PathLike[str]


def run(
    data: PathLike | None = None,
    *,
    out: PathLike,
    recipe: str | None = None,
    config: PathLike | None = None,
    seed: int | None = None,
    per_class: int | None = None,
    classes: int | None = None,
    image_size: int | None = None,
    teachers: int | None = None,
    student: str | None = None,
    external: str | None = None,
    unlabelled: PathLike | None = None,
    max_ms: float | None = None,
    max_mb: float | None = None,
    workers: int | None = None,
    reuse: PathLike | None = None,
    labels: PathLike | Sequence[PathLike] = (),
    from_run: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Result:
    """Train all three stages. The arguments are the command's flags, and `from_run` is `--from`.

    `settings` takes any other, as in `{"meta_distiller.beta": 0.5}`. Bad input raises `FewdistillError`.
    """
    flags = {
        "data": None if data is None else os.fspath(data),
        "recipe": recipe,
        "seed": seed,
        "per_class": per_class,
        "classes": classes,
        "image_size": image_size,
        "teachers": teachers,
        "student": student,
        "external": external,
        "max_ms": max_ms,
        "max_mb": max_mb,
        "workers": workers,
        "reuse": None if reuse is None else os.fspath(reuse),
        "from": None if from_run is None else os.fspath(from_run),
        "labels": [os.fspath(own) for own in ([labels] if isinstance(labels, str | os.PathLike) else labels)]
        or None,
        "unlabelled": None if unlabelled is None else os.fspath(unlabelled),
    }
    overrides = merged(
        normalise(read_config(os.fspath(config)) if config else {}),
        normalise(settings or {}),
        normalise({name: value for name, value in flags.items() if value is not None}),
    )
    return train(Run.resolve(Path(out), overrides))
