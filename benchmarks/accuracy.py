"""The default recipe's accuracy. It writes one of the tables in docs/results.md.

Further flags are `fewdistill run`'s, for every run; the table is then only printed.
"""

import sys
from argparse import ArgumentParser
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean

from conditions import CONDITIONS, PILES, Place, folder_of
from page import Cells, table, write_table

from fewdistill.exits import exit_status
from fewdistill.runs.folder import Run
from fewdistill.runs.jobs import EMBEDDINGS
from fewdistill.runs.results import METRICS
from fewdistill.settings.flags import parse_flags
from fewdistill.settings.overrides import Settings, merged
from fewdistill.training.pipeline import train
from fewdistill_core.artifacts import MANIFEST
from fewdistill_core.features.embeddings import vectors_file
from fewdistill_core.files import read_json
from rows import CIFAR_CURVE, ROWS, WHOLE_CUB, Row

FROZEN, FINE_TUNED, DINOV2 = "the same, frozen", "the same by fine-tuning", "facebook/dinov2-small"
LARGE_BUDGET: Settings = {"max_ms": 300, "max_mb": 200}
STUDENT_ALONE: Settings = {"baseline": False, "report": False, "onnx": False}


@dataclass(frozen=True)
class Bench:
    datasets: Path
    out: Path
    seeds: int = 1
    tuning: bool = False
    changes: Settings | None = None
    only: list[str] | None = None

    def rows(self, rows: Iterable[Row]) -> list[Row]:
        return [row for row in rows if (row.name in self.only if self.only else not row.needs_gpu)]

    def run(
        self, row: Row, seed: int = 0, condition: str = "", changes: Settings | None = None, variant: str = ""
    ) -> Path:
        folder = folder_of(self.out, row.name, condition or variant) / f"{'tuning_' * self.tuning}seed_{seed}"
        if not (folder / METRICS).is_file():
            own = merged(row.settings(self.datasets, self.out, self.tuning), {"seed": seed}, changes or {})
            if condition:
                made = folder.with_name(f"for_{folder.name}")
                place = Place(Run.stored(self.run(row, seed)), row.name, self.datasets, made)
                own = merged(own, CONDITIONS[condition][1](place), STUDENT_ALONE)
            run = Run.resolve(folder, merged(own, self.changes or {}))
            self._lend_embeddings([*PILES] if condition == "foreign" else [row.name.partition("_")[0]], folder)
            print(train(run), flush=True)
        return folder

    def seeded(self, row: Row) -> list[Path]:
        """The first has the baseline."""
        return [self.run(row, seed, changes={"baseline": not seed}) for seed in range(self.seeds)]

    def large(self, row: Row) -> Path:
        return replace(self, out=self.out / "large").run(row, changes=LARGE_BUDGET)

    def _lend_embeddings(self, sets: list[str], folder: Path) -> None:
        """Other runs have seen many of its images. The job takes what holds, and no result changes."""
        for file in (
            file for name in sets for file in self.out.glob(f"{name}*/*/{EMBEDDINGS.name}/{MANIFEST}")
        ):
            for number, network in enumerate(read_json(file)["networks"] if file.parents[1] != folder else ()):
                lent = folder / f"cache/embeddings-{network['key']}/{'-'.join(file.parts[-4:-2])}.safetensors"
                lent.parent.mkdir(parents=True, exist_ok=True)
                lent.unlink(missing_ok=True)
                lent.symlink_to(file.with_name(vectors_file(number)))


def accuracy(runs: Iterable[Path]) -> float:
    return mean(100 * read_json(run / METRICS)["student"]["test_accuracy"] for run in runs)


def beside(runs: Iterable[Path], model: str) -> float | None:
    """The accuracy of another model that the runs list."""
    listed = (own for run in runs for own in read_json(run / METRICS)["options"]["rows"])
    found = [100 * own["accuracy"] for own in listed if own["name"].startswith(model) and own["accuracy"]]
    return mean(found) if found else None


def students(runs: Iterable[Path]) -> str:
    names = (read_json(run / METRICS)["options"]["rows"][0]["name"] for run in runs)
    return "; ".join(dict.fromkeys(name.removeprefix("student: ") for name in names))


def default_budget(bench: Bench) -> str:
    rows: list[Cells] = []
    for row in bench.rows(ROWS.values()):
        runs = bench.seeded(row)
        ours, others = accuracy(runs), (beside(runs, model) for model in (FROZEN, FINE_TUNED, DINOV2))
        if row.target and ours < row.target:
            print(f"{row.name} MISSES its target of {row.target}: {ours:.1f}", file=sys.stderr)
        rows.append([row.title, students(runs), len(runs), f"**{ours:.1f}**", *others])
    return table(["data", "student", "seeds", "fewdistill", "frozen", "fine-tuning", "DINOv2"], rows)


def large_budget(bench: Bench) -> str:
    rows: list[Cells] = [
        [row.title, accuracy([bench.large(row)]), beside([bench.run(row)], DINOV2)]
        for row in bench.rows(ROWS.values())
    ]
    return table(["data", "student", "DINOv2 at 168 px"], rows)


def dirty_data(bench: Bench) -> str:
    sets, rows = bench.rows(ROWS[name] for name in PILES), list[Cells]()
    for condition, (title, _) in {"": ("clean", None), **CONDITIONS}.items():
        cells = [accuracy(bench.run(row, seed, condition) for seed in range(bench.seeds)) for row in sets]
        rows.append([title, *cells, f"**{mean(cells):.1f}**"])
    return table(["data", *(row.title.partition(",")[0] for row in sets), "mean"], rows)


def whole_cub(bench: Bench) -> str:
    runs = {
        "the default": [bench.run(WHOLE_CUB, changes={"baseline": True})],
        "300 ms and 200 MB": [bench.large(WHOLE_CUB)],
    }
    rows = [
        [
            budget,
            students(own),
            f"**{accuracy(own):.1f}**",
            *(beside(own, m) for m in (FROZEN, FINE_TUNED, DINOV2)),
        ]
        for budget, own in runs.items()
    ]
    return table(["budget", "student", "fewdistill", "frozen", "fine-tuning", "DINOv2"], rows)


def cifar_curve(bench: Bench) -> str:
    runs = [bench.run(ROWS["cifar"]), *(bench.run(row, changes=STUDENT_ALONE) for row in CIFAR_CURVE)]
    rows: list[Cells] = [["fewdistill", *(f"**{accuracy([run]):.1f}**" for run in runs)]]
    for name, model in {"frozen": FROZEN, "DINOv2": DINOV2}.items():
        rows.append([name, *(beside([run], model) for run in runs)])
    return table(["images per class", *(f"{row.per_class:,}" for row in (ROWS["cifar"], *CIFAR_CURVE))], rows)


TABLES: dict[str, Callable[[Bench], str]] = {
    "default": default_budget,
    "large": large_budget,
    "dirty": dirty_data,
    "cub": whole_cub,
    "curve": cifar_curve,
}


def main() -> None:
    parser = ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--datasets", type=Path, required=True, help="holds the unpacked sets")
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"), help="finished work is reused")
    parser.add_argument("--table", choices=TABLES, default="default")
    parser.add_argument("--rows", nargs="+", choices=ROWS)
    parser.add_argument("--seeds", type=int, default=3, help="for the default and the dirty table")
    parser.add_argument("--tuning", action="store_true", help="score on the tuning images instead")
    options, flags = parser.parse_known_args()
    places = options.datasets.resolve(), options.out.resolve()
    found = TABLES[options.table](
        Bench(*places, options.seeds, options.tuning, parse_flags(flags), options.rows)
    )
    if flags or options.tuning or options.rows:
        print(found)
    else:
        write_table(f"benchmarks/accuracy.py --table {options.table}", found)


if __name__ == "__main__":
    sys.exit(exit_status(main))
