"""The networks that the recipe chooses from, and which of them fit a budget."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from fewdistill.estimator.frozen import FrozenSpec
from fewdistill.settings.overrides import CONFIGS, read_config
from fewdistill_core.budget import Budget, Cost
from fewdistill_core.errors import FewdistillError
from fewdistill_core.images.reading import MAX_IMAGE_SIZE
from fewdistill_core.images.sizes import Size, side_of, size_in_words
from fewdistill_core.networks import NetworkSpec, build_network

_TRIED = 3
_WITHIN_REACH = 4  # points behind the best in the table, beyond which a candidate is not tried
_LEAST_SIDE_PASSED_ON = 160  # later stages see the first one's pixels
_FIRSTS_SHARE = 0.7  # of a limit on time, that a first stage may take
_MOST_SHARE = 0.5  # of the images, that a stage in the middle takes of a mean time
_TIMING_ERROR = 1.5  # of the table's latencies, once they are scaled to this machine


@dataclass(frozen=True)
class Candidate:
    """A network at one input size, with its listed cost and accuracy."""

    name: str
    size: int
    blocks: int | None
    ms: float
    mb: float
    accuracy: float = 0.0  # in the table, in percent
    held_out: float | None = None  # on the user's images, from 0 to 1
    images: int = 0  # that it was tried on
    int8: bool = False  # the costs are those of its export in int8
    height: int | None = None  # of an input that is no square; `size` is then the side of an equal area
    width: int | None = None
    patches: bool = False  # its head reads them
    padded: bool = False
    is_later: bool = False  # it is a cascade's stage after the first

    @property
    def input(self) -> Size:
        return [self.height, self.width] if self.height and self.width else self.size

    @property
    def title(self) -> str:
        parts = [
            self.name.partition(".")[0],
            f"{self.blocks} blocks" if self.blocks else "",
            size_in_words(self.input),
            "padded" if self.padded else "",
            "on patches" if self.patches else "",
        ]
        return ", ".join(part for part in parts if part)

    @property
    def is_foundation(self) -> bool:
        return "dinov2" in self.name

    def spec(self, outputs: int = 0) -> NetworkSpec:
        spec = NetworkSpec(self.name, outputs, self.input, blocks=self.blocks, reads_patches=self.patches)
        return replace(spec, reads_depths=bool(outputs) and not self.patches)

    def frozen(self) -> FrozenSpec:
        """A later stage takes the first one's pixels, and runs in int8."""
        return FrozenSpec(
            self.spec(), shipped().first.size if self.is_later else None, self.is_later, is_listed=True
        )

    def at(self, size: Size) -> "Candidate":
        height, width = (None, None) if isinstance(size, int) else size
        ms = self.ms * (side_of(size) / self.size) ** 2
        return replace(self, size=side_of(size), height=height, width=width, ms=ms)

    def shaped(self, side: float, aspect: float) -> "Candidate":
        """With about the area of that square, and that width over height."""
        step = 14 if self.is_foundation else 16
        height, width = (
            step * int(np.clip(round(side * aspect**power / step), 2, MAX_IMAGE_SIZE // step))
            for power in (-0.5, 0.5)
        )
        return self.at(height if height == width else [height, width])


class Tables(NamedTuple):
    """What `configs/students.yaml` and `configs/cascade.yaml` hold."""

    students: list[Candidate]
    small_budget: Candidate  # for a single network, where no budget is given
    first: Candidate
    later: list[Candidate]
    trained: Candidate


class Shortlist(NamedTuple):
    """The candidates for the first stage, and the networks that may follow it."""

    first: list[Candidate]  # worth trying, the likeliest first; none for a student that the table lacks
    later: list[Candidate]  # the further stages


@cache
def shipped() -> Tables:
    students, cascade = (read_config(str(CONFIGS / f"{name}.yaml")) for name in ("students", "cascade"))
    return Tables(
        [Candidate(**row) for row in students["candidates"]],
        Candidate(**students["default_budget"]),
        Candidate(**cascade["first"]),
        [Candidate(**row, is_later=True) for row in cascade["later"]],
        Candidate(**cascade["trained"]),
    )


def listed(name: str, blocks: int | None = None, int8: bool = False) -> list[Candidate]:
    """The tables' entries for that network, whether or not its name has the weights' tag."""
    rows = [*shipped().students, *shipped().later]
    return [
        row
        for row in rows
        if name in (row.name, row.name.partition(".")[0]) and (row.blocks, row.int8) == (blocks, int8)
    ]


def usual_networks() -> list[FrozenSpec]:
    """The cascade's first two networks, which are quick and seldom make the same mistake."""
    return [shipped().first.frozen(), shipped().later[0].frozen()]


def listed_ms(spec: FrozenSpec) -> float | None:
    """That network's latency by the tables, where they have it."""
    network = spec.network
    rows = listed(network.name, network.blocks, spec.int8)
    nearest = min(
        rows, key=lambda row: (abs(row.size - side_of(network.image_size or 0)), not row.is_later), default=None
    )
    return nearest.at(network.image_size).ms if nearest and network.image_size else None


def shortlist(budget: Budget, name: str | None, size: Size | None, may_cascade: bool) -> Shortlist:
    """The most accurate networks that fit, by the tables. `name` and `size` fix the first network's."""
    students = (
        [row for row in (*listed(name), *listed(name, int8=True)) if not row.is_later]
        if name
        else shipped().students
    )
    if size:  # each network once, from its nearest size
        by_distance = sorted(students, key=lambda candidate: -abs(candidate.size - side_of(size)))
        students = list({(row.name, row.blocks, row.int8): row.at(size) for row in by_distance}.values())
    students = sorted(students, key=lambda candidate: (-candidate.accuracy, candidate.ms))
    if not students:
        return Shortlist([], shipped().later if may_cascade else [])
    if may_cascade and budget == Budget():
        return Shortlist([shipped().first.at(size) if size else shipped().first], shipped().later)
    try:
        singles = within_budget(students, budget.limit_ms, budget.max_mb)
    except FewdistillError:
        if not (name or (size and budget == Budget())):  # what the user names wins
            raise
        singles = [min(students, key=lambda candidate: (candidate.int8, candidate.ms))]
    if not may_cascade:
        return Shortlist(singles, [])
    cheapest = min(students, key=lambda row: row.ms)
    pace = timed(cheapest).ms / cheapest.ms if budget.limit_ms else 1.0
    firsts = [
        row
        for row in students
        if not row.is_foundation
        and (size or row.size >= _LEAST_SIDE_PASSED_ON)
        and pace * row.ms <= _FIRSTS_SHARE * (budget.limit_ms or math.inf)
    ]
    chains = [
        [first, *shipped().later[: count + 1]] for first in firsts[:1] for count in range(len(shipped().later))
    ]
    best = max(chains, key=lambda chain: _expected_accuracy(chain, budget, pace), default=None)
    if best and _expected_accuracy(best, budget, pace) > singles[0].accuracy:
        return Shortlist(best[:1], best[1:])
    return Shortlist(singles, [])


def _expected_accuracy(chain: list[Candidate], budget: Budget, pace: float) -> float:
    """Each stage gains part of the way to its own, by the images that it can take for each mistake so far."""
    accuracy, spare = chain[0].accuracy, (budget.mean_ms or math.inf) / pace - chain[0].ms
    if spare <= 0 or not budget.holds([Cost(pace * row.ms, row.mb) for row in chain]):
        return 0
    for stage in chain[1:]:
        share = min(spare / stage.ms, 1 if stage is chain[-1] else _MOST_SHARE)
        accuracy += (stage.accuracy - accuracy) * (1 - math.exp(-share / (1 - accuracy / 100)))
        spare -= share * stage.ms
    return accuracy


def within_budget(
    candidates: list[Candidate], max_ms: float | None, max_mb: float | None, most: int = _TRIED
) -> list[Candidate]:
    is_timed = max_ms is not None
    if max_ms is None and max_mb is None:
        max_ms, max_mb = shipped().small_budget.ms, shipped().small_budget.mb
    small = [candidate for candidate in candidates if candidate.mb <= (max_mb or np.inf)]
    cheapest = (
        min(small, key=lambda row: row.ms) if small else min(candidates, key=lambda row: (row.mb, row.ms))
    )
    pace = timed(cheapest).ms / cheapest.ms if is_timed else 1.0
    fitting: list[Candidate] = []
    for entrant in small:
        if len(fitting) == most or (fitting and entrant.accuracy < fitting[0].accuracy - _WITHIN_REACH):
            break
        is_close = max_ms and is_timed and max_ms / _TIMING_ERROR < entrant.ms * pace < max_ms * _TIMING_ERROR
        entrant = timed(entrant) if is_close else replace(entrant, ms=entrant.ms * pace)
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


def cost_here(candidate: Candidate) -> Cost:
    """Measure it with ten classes and, on patches, with an inspector's head, which is the larger kind."""
    from fewdistill_core.deploy.latency import measured_cost  # onnx is slow to import

    spec = replace(candidate.spec(10), remembers=candidate.patches)
    return measured_cost(build_network(spec), candidate.int8)


@cache
def timed(candidate: Candidate) -> Candidate:
    return replace(candidate, ms=cost_here(candidate).ms)
