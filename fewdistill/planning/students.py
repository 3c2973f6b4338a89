"""Choosing the student and its input size: the most accurate candidate that fits the user's device."""

import logging
from dataclasses import dataclass, replace
from functools import cache
from statistics import mean

import numpy as np

from datamodules import ImageDataModule
from fewdistill.settings.devices import placement
from fewdistill.settings.general import General
from fewdistill.settings.overrides import CONFIGS, Settings, read_config
from fewdistill_core.errors import FewdistillError
from fewdistill_core.features.extraction import features_of
from fewdistill_core.fitting.fit import fit
from fewdistill_core.networks import NetworkSpec, build_network, freeze
from fewdistill_core.sources.source import place

log = logging.getLogger("fewdistill")
_TRIED = 3
_WITHIN_REACH = 4  # points behind the best in the table, beyond which a candidate is not tried
_EVIDENCE_OF_THE_TABLE = 600  # it counts as much as so many of the user's images
_TRIED_IMAGES, TRIED_CLASSES = 400, 40
_TIMING_ERROR = 1.5  # of the table's latencies, once they are scaled to this machine


@dataclass(frozen=True)
class Candidate:
    name: str
    size: int
    blocks: int | None
    ms: float
    mb: float
    accuracy: float = 0.0  # in the table, in percent
    held_out: float | None = None  # on the user's images, from 0 to 1
    images: int = 0  # that it was tried on
    int8: bool = False  # the costs are those of its export in int8

    @property
    def title(self) -> str:
        return (
            f"{self.name.partition('.')[0]}{f', {self.blocks} blocks' if self.blocks else ''}, {self.size} px"
        )

    @property
    def is_foundation(self) -> bool:
        return "dinov2" in self.name

    def spec(self, outputs: int = 0) -> NetworkSpec:
        return NetworkSpec(self.name, outputs, self.size, blocks=self.blocks, reads_depths=bool(outputs))

    def at(self, size: int) -> "Candidate":
        return replace(self, size=size, ms=self.ms * (size / self.size) ** 2)


@cache
def shipped() -> tuple[Candidate, list[Candidate]]:
    """The default budget, and the candidates."""
    table = read_config(str(CONFIGS / "students.yaml"))
    return Candidate(**table["default_budget"]), [Candidate(**row) for row in table["candidates"]]


def shortlist(budget: General, chosen: Settings) -> list[Candidate]:
    """Those worth trying, the likeliest first. None for a student that the table lacks."""
    name, size = chosen.get("meta_distiller", {}).get("backbone"), chosen["data"].get("image_size")
    candidates = [
        candidate
        for candidate in shipped()[1]
        if not name or (name in (candidate.name, candidate.name.partition(".")[0]) and not candidate.blocks)
    ]
    if size:  # each network once, from its nearest size
        by_distance = sorted(candidates, key=lambda candidate: -abs(candidate.size - size))
        candidates = list({(row.name, row.blocks, row.int8): row.at(size) for row in by_distance}.values())
    candidates.sort(key=lambda candidate: (-candidate.accuracy, candidate.ms))
    try:
        return _fitting(candidates, budget.max_ms, budget.max_mb) if candidates else []
    except FewdistillError:
        if name or (size and not (budget.max_ms or budget.max_mb)):  # what the user names wins
            return [min(candidates, key=lambda candidate: (candidate.int8, candidate.ms))]
        raise


def _fitting(candidates: list[Candidate], max_ms: float | None, max_mb: float | None) -> list[Candidate]:
    is_timed = max_ms is not None
    if max_ms is None and max_mb is None:
        max_ms, max_mb = shipped()[0].ms, shipped()[0].mb
    small = [candidate for candidate in candidates if candidate.mb <= (max_mb or np.inf)]
    cheapest = (
        min(small, key=lambda row: row.ms) if small else min(candidates, key=lambda row: (row.mb, row.ms))
    )
    pace = _timed(cheapest).ms / cheapest.ms if is_timed else 1.0
    fitting: list[Candidate] = []
    for entrant in small:
        if len(fitting) == _TRIED or (fitting and entrant.accuracy < fitting[0].accuracy - _WITHIN_REACH):
            break
        is_close = max_ms and is_timed and max_ms / _TIMING_ERROR < entrant.ms * pace < max_ms * _TIMING_ERROR
        entrant = _timed(entrant) if is_close else replace(entrant, ms=entrant.ms * pace)
        # A second size of one network says little that the table does not.
        if entrant.ms <= (max_ms or np.inf) and entrant.name not in {other.name for other in fitting}:
            fitting.append(entrant)
    if not fitting:
        asked = " and ".join(f"{value:g} {unit}" for value, unit in ((max_ms, "ms"), (max_mb, "MB")) if value)
        raise FewdistillError(
            f"No candidate is within {asked}. The cheapest is {cheapest.title}, which takes "
            f"{cheapest.ms * pace:.1f} ms and {cheapest.mb:.1f} MB. Raise the budget, or name a --student."
        )
    return fitting


@cache
def _timed(candidate: Candidate) -> Candidate:
    from fewdistill_core.deploy.latency import measured_cost  # onnx is slow to import

    return replace(candidate, ms=measured_cost(build_network(candidate.spec(10)), candidate.int8).ms)


def choose(candidates: list[Candidate], data: ImageDataModule, trainer: Settings) -> list[Candidate]:
    """Try them on the training images, and put the best first.

    A hundred images rank close candidates badly, so their evidence only shifts the table's.
    """
    train = data.splits["train"]
    classes = np.random.default_rng(0).permutation(len(data.class_names))[:TRIED_CLASSES]
    per_class = max(5, _TRIED_IMAGES // len(classes))
    positions = train.first_of_each(classes, per_class)
    tried = [_tried(candidate, data, positions, trainer) for candidate in candidates]
    surprises = [100 * (candidate.held_out or 0) - candidate.accuracy for candidate in tried]
    say = tried[0].images / (tried[0].images + _EVIDENCE_OF_THE_TABLE)
    scores = {
        candidate: candidate.accuracy + say * (gap - mean(surprises))
        for candidate, gap in zip(tried, surprises, strict=True)
    }
    return sorted(tried, key=lambda candidate: -scores[candidate])


def _tried(candidate: Candidate, data: ImageDataModule, positions: np.ndarray, trainer: Settings) -> Candidate:
    network = freeze(build_network(candidate.spec(), pretrained=True))
    train = data.splits["train"].among(positions).renumbered()
    place(network, *placement(trainer))
    features = features_of(network, data.whole_images(candidate.size).batches(positions, data.batch_size))
    answers = train.answers(fit(data.task, [features], train.examples()).panel.held_out).answerable()
    classes = len(answers.labels.unique())
    if classes < 1 + data.task.has_classes:
        return candidate
    held_out = answers.balanced.value
    among = f"{len(answers)} images" + f" of {classes} of the classes" * (classes < len(data.class_names))
    log.info("Frozen, %s is %.1f%% right on %s, held out.", candidate.title, 100 * held_out, among)
    return replace(candidate, held_out=round(held_out, 4), images=len(answers))
