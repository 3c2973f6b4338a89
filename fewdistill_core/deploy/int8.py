"""Choosing a student's form in int8, and checking it on real images."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto

from fewdistill_core.deploy.latency import Cost, cost_of
from fewdistill_core.deploy.light import as_inputs, session_of
from fewdistill_core.deploy.quantising import weights_only, with_activations
from fewdistill_core.errors import FewdistillError, require

MOST_LOSS = 0.01  # of accuracy
_FAITHFUL = 0.025  # the mean share of probability that may move between classes
_WORTH_IT = 0.9  # of float's latency


@dataclass(frozen=True)
class Trial:
    """Images as (N, size, size, 3) bytes."""

    calibration: np.ndarray
    choice: np.ndarray  # others, on which the form is chosen
    scored: np.ndarray  # those that the student never learnt from; there may be none
    labels: np.ndarray  # of the scored


@dataclass(frozen=True)
class Int8:
    model: ModelProto
    form: str
    costs: tuple[Cost, Cost]  # float's first
    images: int
    agreement: float
    accuracies: tuple[float, float] | None

    def __str__(self) -> str:
        lines = [f"{'':6}{'MB':>7}{'ms':>8}{'same label':>12}" + f"{'accuracy':>10}" * bool(self.accuracies)]
        for at, (name, agreement) in enumerate({"float": 1, "int8": self.agreement}.items()):
            accuracy = f"{self.accuracies[at]:>10.1%}" if self.accuracies else ""
            lines.append(
                f"{name:6}{self.costs[at].mb:>7.1f}{self.costs[at].ms:>8.1f}{agreement:>12.1%}{accuracy}"
            )
        checked = (
            f"It was checked on {self.images} images that the student never learnt from."
            if self.accuracies
            else f"It was compared on {self.images} images. For its accuracy, give labelled ones as --data."
        )
        return "\n".join([*lines, f"Its large layers have {self.form}. {checked}"])


def in_int8(model: ModelProto, trial: Trial, size: int) -> Int8:
    """The quicker form if it stays close to float, and else the smaller weights alone; or a refusal."""
    expected, cost = _probabilities(model, trial.choice), cost_of(model, size)
    quick = with_activations(model, trial.calibration)
    if _moved(expected, quick, trial.choice) <= _FAITHFUL and cost_of(quick, size).ms <= _WORTH_IT * cost.ms:
        with suppress(FewdistillError):  # it can be faithful on the images that it knows, and not on others
            return _checked(model, quick, "weights and activations in int8", trial, cost)
    form = "weights in int8 and compute in float, so it is no quicker"
    return _checked(model, weights_only(model), form, trial, cost)


def _checked(model: ModelProto, found: ModelProto, form: str, trial: Trial, cost: Cost) -> Int8:
    found.ir_version = model.ir_version
    pixels = trial.scored if len(trial.scored) else trial.choice
    before, after = (_probabilities(own, pixels).argmax(1) for own in (model, found))
    agreement, accuracies = float((before == after).mean()), None
    if len(trial.scored):
        accuracies = float((before == trial.labels).mean()), float((after == trial.labels).mean())
        require(
            accuracies[0] - accuracies[1] <= MOST_LOSS + 1e-9,
            f"In int8, the accuracy on {len(pixels)} images falls by "
            f"{100 * (accuracies[0] - accuracies[1]):.1f} points, from {accuracies[0]:.1%} to "
            f"{accuracies[1]:.1%}, so nothing was written. Export it without --int8.",
        )
    else:
        moved = _moved(_probabilities(model, trial.choice), found, trial.choice)
        require(
            moved <= _FAITHFUL,
            f"In int8, {1 - agreement:.1%} of the labels change and {moved:.1%} of the probability moves, "
            "so nothing was written. Export it without --int8, or give new labelled images as --data to "
            "measure the loss.",
        )
    return Int8(found, form, (cost, cost_of(found, pixels.shape[1])), len(pixels), agreement, accuracies)


def _probabilities(model: ModelProto, pixels: np.ndarray) -> np.ndarray:
    """One image at a time, as ranges that are found while running depend on the batch."""
    session = session_of(model.SerializeToString())
    return np.concatenate([session.run(None, as_inputs(own[None]))[0] for own in pixels])


def _moved(expected: np.ndarray, model: ModelProto, pixels: np.ndarray) -> float:
    return float(np.abs(expected - _probabilities(model, pixels)).sum(1).mean() / 2)
