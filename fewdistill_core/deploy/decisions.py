"""From a student's outputs to the cells that `predict` prints. A student's manifest names one."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from fewdistill_core.spreadsheet import as_text

Ranked = Sequence[tuple[str, float]]  # outputs' names and values, the largest first


class Decision(NamedTuple):
    outputs: Sequence[str]  # their names in ONNX
    cells: Callable[[Ranked, Sequence[str]], dict[str, str]]  # by column, given every output's name
    is_ranked: bool  # only the first few outputs are wanted


def _likeliest(top: Ranked, _names: Sequence[str]) -> dict[str, str]:
    cells: dict[str, str] = {}
    for rank, (label, confidence) in enumerate(top, 1):
        suffix = f"_{rank}" * (rank > 1)
        cells |= {f"label{suffix}": as_text(label), f"confidence{suffix}": f"{confidence:.4f}"}
    return cells


def _values(top: Ranked, names: Sequence[str]) -> dict[str, str]:
    return {as_text(name): f"{dict(top)[name]:.4f}" for name in names}


DECISIONS = {
    "likeliest": Decision(["probabilities"], _likeliest, True),
    "inspection": Decision(["probabilities", "score"], _likeliest, True),
    "values": Decision(["values"], _values, False),
}
