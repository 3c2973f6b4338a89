"""Which sources teach the student on a step, and how strongly."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fewdistill_core.meta.hypergradient import Phase
from fewdistill_core.sources.weighing import Weighing


@dataclass(frozen=True)
class Guidance:
    weighing: Weighing
    scales: Mapping[str, float]  # of the map losses that are on
    phases: Sequence[Phase]  # of the look-ahead

    @classmethod
    def of(cls, weighing: Weighing, asked: Sequence[Phase], looks_ahead: bool) -> "Guidance":
        """The `asked` phases, each scaled by its source's trust."""
        scaled = [Phase(p.source, p.steps, p.scale * weighing.trust.get(p.source, 0)) for p in asked]
        scales = {phase.source: phase.scale for phase in scaled if phase.scale}
        return cls(weighing, scales, [phase for phase in scaled if looks_ahead and phase.scale and phase.steps])

    @property
    def sources(self) -> list[str]:
        """The others are not run at all."""
        return [name for name, trust in self.weighing.trust.items() if trust]
