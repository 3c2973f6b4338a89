"""Whether the meta-networks beat uniform weights, at the meta rate that validation images choose."""

from pathlib import Path
from statistics import mean

import torch
from page import Cells, table, write_table

from claims import final_strengths, hits
from fewdistill.reporting.evidence import Evidence
from fewdistill.runs.folder import Run
from fewdistill_core.scores import paired_gain
from protocol import Comparison, parser

META_RATES = (1e-4, 1e-3, 1e-2)
SEEDS_BY_PAIRS = {"same": 3, "all": 1}


def evidence(run: Path) -> Evidence:
    return Evidence(Run.stored(run))


def percent(run: Evidence, split: str) -> float:
    return 100 * run.metrics["student"][f"{split}_accuracy"]


def spread(run: Evidence) -> str:
    strengths = final_strengths(run).values()
    return f"{min(strengths):.2f} to {max(strengths):.2f}"


def choose_rate(cifar: Comparison) -> float:
    runs = {rate: evidence(cifar.run(0, "ensemble", meta_lr=rate)) for rate in META_RATES}
    rows: list[Cells] = [["uniform", "1", percent(evidence(cifar.run(0, "ensemble_uniform")), "val")]]
    rows += [[f"{rate:g}", spread(run), percent(run, "val")] for rate, run in runs.items()]
    write_table(
        "benchmarks/meta_learning.py, on rates,", table(["meta rate", "λ at the end", "validation"], rows)
    )
    return max(runs, key=lambda rate: percent(runs[rate], "val"))


def against_uniform(cifar: Comparison, rate: float, pairs: str) -> Cells:
    seeds = range(SEEDS_BY_PAIRS[pairs])
    learnt = [evidence(cifar.run(seed, "ensemble", meta_lr=rate, pairs=pairs)) for seed in seeds]
    uniform = [evidence(cifar.run(seed, "ensemble_uniform", pairs=pairs)) for seed in seeds]
    gains = [paired_gain(hits(ours), hits(theirs)) for ours, theirs in zip(learnt, uniform, strict=True)]
    return [
        len(final_strengths(learnt[0])),
        spread(learnt[0]),
        *(mean(percent(run, "test") for run in runs) for runs in (learnt, uniform)),
        "; ".join("{:+.1f} ({:+.1f} to {:+.1f})".format(*100 * torch.tensor(gain)) for gain in gains),
    ]


def main() -> None:
    options = parser(__doc__).parse_args()
    cifar = Comparison.of_cifar(options.cifar, options.out)
    rate = choose_rate(cifar)
    headings = [
        "pairs",
        "λ at the end",
        "`ensemble`",
        "`ensemble_uniform`",
        "each seed's gain, and its 95% interval",
    ]
    rows = [against_uniform(cifar, rate, pairs) for pairs in SEEDS_BY_PAIRS]
    write_table("benchmarks/meta_learning.py", table(headings, rows))


if __name__ == "__main__":
    main()
