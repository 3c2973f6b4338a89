"""Which images each teacher trains on: bootstrap bags, and their reweighting by boosting."""

from collections.abc import Sequence

import numpy as np

from fewdistill_core.seeding import generator


def draw_bag(
    labels: np.ndarray, seed: int, bag: int, size: float = 1.0, weights: np.ndarray | None = None
) -> np.ndarray:
    """Indices drawn with replacement, class by class so that none is missing: `size` draws per image."""
    random = generator(seed, "bag", bag)
    draws = []
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        chances = None if weights is None else weights[members] / weights[members].sum()
        draws.append(random.choice(members, max(1, round(size * len(members))), p=chances))
    return np.concatenate(draws)


def out_of_bag(bag: np.ndarray, images: int) -> np.ndarray:
    return np.setdiff1d(np.arange(images), bag)


def samme(
    labels: np.ndarray, predictions: Sequence[np.ndarray], classes: int
) -> tuple[np.ndarray, list[float]]:
    """The image weights for the next teacher, and each earlier teacher's say in the vote."""
    weights = np.full(len(labels), 1 / len(labels))
    says = []
    for predicted in predictions:
        wrong = predicted != labels
        # Half an image's worth of error keeps the say of a faultless teacher finite.
        error = np.clip(weights[wrong].sum(), 0.5 / len(labels), 1 - 0.5 / len(labels))
        say = max(0.0, float(np.log((1 - error) / error) + np.log(classes - 1)))
        weights = weights * np.exp(say * wrong)
        weights /= weights.sum()
        says.append(say)
    return weights, says
