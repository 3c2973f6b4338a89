"""How far a student's maps are from a source's, pair by pair and channel by channel."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor, nn

from fewdistill_core.errors import require
from fewdistill_core.networks import MapShape
from fewdistill_core.pooling import averaged_to

Pair = tuple[int, int]  # (source depth, student depth), from 0
PairChoice = Literal["all", "same", "near"] | list[list[int]]


def candidate_pairs(choice: PairChoice, source_depths: int, student_depths: int) -> list[Pair]:
    """σ. Named choices line the networks up at their deepest maps; a list counts depths from 1."""
    every = [(m, n) for m in range(source_depths) for n in range(student_depths)]
    if isinstance(choice, str):
        reach = {"all": source_depths + student_depths, "near": 1, "same": 0}[choice]
        return [(m, n) for m, n in every if abs((source_depths - m) - (student_depths - n)) <= reach]
    require(
        choice and all(len(pair) == 2 and (pair[0] - 1, pair[1] - 1) in every for pair in choice),
        f"meta_distiller.pairs is {choice}; each pair must be [source depth, student depth], "
        f"from 1 to {source_depths} and from 1 to {student_depths}.",
    )
    return list(dict.fromkeys((m - 1, n - 1) for m, n in choice))


class Matching(nn.Module):
    """err[m,n,c] = spatial mean of (r(T_n)[c] - H_m[c])^2, at the smaller of the two maps' sizes."""

    def __init__(self, pairs: Sequence[Pair], source: Sequence[MapShape], student: Sequence[MapShape]) -> None:
        super().__init__()
        self.pairs = list(pairs)
        self.sizes = [
            (min(source[m].height, student[n].height), min(source[m].width, student[n].width)) for m, n in pairs
        ]
        self.linear_maps = nn.ModuleList(nn.Linear(student[n].channels, source[m].channels) for m, n in pairs)

    def forward(self, student_maps: Sequence[Tensor], source_maps: Sequence[Tensor]) -> list[Tensor]:
        """One (B, source channels) tensor per pair."""
        student, source = _Pyramids(student_maps), _Pyramids(source_maps)
        errors = []
        for (m, n), size, linear_map in zip(self.pairs, self.sizes, self.linear_maps, strict=True):
            predicted = linear_map(student.at(n, size))  # (B, H, W, C)
            difference = predicted - source.at(m, size).to(predicted.dtype)
            errors.append((difference * difference).mean((1, 2)).to(linear_map.weight.dtype))
        return errors


class _Pyramids:
    """Pools each map once per size, from the smallest copy at hand that divides evenly."""

    def __init__(self, maps: Sequence[Tensor]) -> None:
        self.levels = [{tuple(feature_map.shape[2:]): feature_map} for feature_map in maps]

    def at(self, depth: int, size: tuple[int, int]) -> Tensor:
        levels = self.levels[depth]
        if size not in levels:
            even = [s for s in levels if s[0] % size[0] == 0 and s[1] % size[1] == 0]
            levels[size] = averaged_to(levels[min(even, default=max(levels))], size)
        return levels[size].permute(0, 2, 3, 1)


def transfer_loss(errors: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    """L_de = sum over pairs and channels of a * err, with a = λ * w, as a mean over the batch."""
    terms = [(weight * error).sum() for weight, error in zip(weights, errors, strict=True)]
    return sum(terms[1:], terms[0]) / len(errors[0])
