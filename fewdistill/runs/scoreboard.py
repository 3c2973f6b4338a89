"""A comparison's results: one file per method, seed and size, gathered into `compare.csv` and a table."""

import csv
import io
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import mean, stdev

from fewdistill_core.files import read_json, write_bytes, write_json
from fewdistill_core.spreadsheet import as_text

COMPARISON = "comparison.yaml"
_SCORE = "score.json"


@dataclass(frozen=True)
class Score:
    method: str
    seed: int
    per_class: int | None
    accuracy: float
    seconds: float  # of every stage that it needs, shared or not

    def folder(self, comparison: Path) -> Path:
        return trial_folder(comparison, self.per_class, self.seed) / self.method

    def save(self, comparison: Path) -> None:
        write_json(self.folder(comparison) / _SCORE, asdict(self))


@dataclass(frozen=True)
class Standing:
    """One method at one size, over its seeds."""

    scores: list[Score]

    @property
    def accuracy(self) -> float:
        return mean(score.accuracy for score in self.scores)

    @property
    def deviation(self) -> float | None:
        return stdev(score.accuracy for score in self.scores) if len(self.scores) > 1 else None

    @property
    def seconds(self) -> float:
        return mean(score.seconds for score in self.scores)

    def __str__(self) -> str:
        return f"{100 * self.accuracy:.1f}" + (
            "" if self.deviation is None else f" ± {100 * self.deviation:.1f}"
        )


def trial_folder(comparison: Path, per_class: int | None, seed: int) -> Path:
    return comparison / f"per_class_{per_class or 'all'}" / f"seed_{seed}"


def read_scores(comparison: Path) -> list[Score]:
    scores = [Score(**read_json(file)) for file in comparison.glob(f"per_class_*/seed_*/*/{_SCORE}")]
    return sorted(scores, key=lambda score: (score.per_class or float("inf"), score.method, score.seed))


def standings(scores: list[Score]) -> list[Standing]:
    """By size, then from the most accurate down."""
    groups = defaultdict(list)
    for score in scores:
        groups[score.per_class, score.method].append(score)
    found = map(Standing, groups.values())
    return sorted(found, key=lambda row: (row.scores[0].per_class or float("inf"), -row.accuracy))


def write_csv(comparison: Path) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["method", "seed", "per_class", "accuracy", "seconds"])
    for score in read_scores(comparison):
        numbers = [score.seed, score.per_class, round(score.accuracy, 6), round(score.seconds, 1)]
        writer.writerow([as_text(score.method), *numbers])
    write_bytes(comparison / "compare.csv", text.getvalue().encode())


def as_table(scores: list[Score]) -> str:
    width = max([22, *(len(score.method) for score in scores)])
    lines = [f"{'method':<{width}}{'per class':>10}{'seeds':>7}{'accuracy %':>14}{'seconds':>10}"]
    for row in standings(scores):
        method, size = row.scores[0].method, row.scores[0].per_class or "all"
        lines.append(f"{method:<{width}}{size:>10}{len(row.scores):>7}{row!s:>14}{row.seconds:>10.0f}")
    return "\n".join(lines)
