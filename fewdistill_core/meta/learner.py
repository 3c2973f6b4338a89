"""θ: the student together with the linear maps r that carry its maps to each source's."""

from collections.abc import Mapping, Sequence
from typing import Literal, cast

from torch import Tensor, nn

from fewdistill_core.errors import require
from fewdistill_core.meta.matching import Matching, Pair, PairChoice, candidate_pairs
from fewdistill_core.networks import MapShape, Network, Outputs

BySource = dict[str, list[Tensor]]
ExternalMap = Literal["own", "fixed", "shared"]


class Learner(nn.Module):
    def __init__(self, student: Network, matchings: Mapping[str, Matching]) -> None:
        super().__init__()
        self.student = student
        self.matchings = nn.ModuleDict(matchings)
        self.embedding_map: nn.Linear | None = None  # from the pooled last map to the external embedding

    def forward(self, images: Tensor, targets: Mapping[str, Sequence[Tensor]]) -> tuple[Outputs, BySource]:
        """The student's outputs, and its errors against each source in `targets`."""
        outputs = self.student(images)
        return outputs, {name: self.matchings[name](outputs.maps, maps) for name, maps in targets.items()}

    def trainable(self) -> dict[str, Tensor]:
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    def pairs(self, source: str) -> list[Pair]:
        return cast(Matching, self.matchings[source]).pairs


def build_learner(
    student: Network, sources: Mapping[str, Sequence[MapShape]], pairs: PairChoice, external_map: ExternalMap
) -> Learner:
    matchings = {
        name: Matching(candidate_pairs(pairs, len(shapes), len(student.shapes)), shapes, student.shapes)
        for name, shapes in sources.items()
    }
    if "external" in sources and external_map == "fixed":
        matchings["external"].requires_grad_(False)
    if "external" in sources and external_map == "shared":
        channels = {name: [shape.channels for shape in shapes] for name, shapes in sources.items()}
        require(
            channels.get("merged") == channels["external"],
            f"meta_distiller.external_map is shared, but the external maps have {channels['external']} "
            f"channels and the merged maps {channels.get('merged', 'are off')}. Use own or fixed.",
        )
        matchings["external"].linear_maps = matchings["merged"].linear_maps
    return Learner(student, matchings)
