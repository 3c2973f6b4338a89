"""The default recipe's accuracy. It writes one of the tables in docs/results.md.

Further flags are `fewdistill run`'s, for every run; the table is then only printed.
"""

import sys
import time
from argparse import ArgumentParser
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import numpy as np
from conditions import CONDITIONS, PILES, Place, folder_of, link
from page import Cells, table, write_table
from reference import DINOV2_BASE, reference_accuracy

from fewdistill import load_student
from fewdistill.exits import exit_status
from fewdistill.runs.baseline import baseline_of
from fewdistill.runs.folder import Run
from fewdistill.runs.jobs import BASELINE
from fewdistill.runs.results import METRICS
from fewdistill.settings.flags import parse_flags
from fewdistill.settings.overrides import Settings, merged
from fewdistill.training.pipeline import train
from fewdistill_core.deploy.latency import measured_cost
from fewdistill_core.deploy.light import as_inputs, session_of
from fewdistill_core.files import read_json
from fewdistill_core.networks import build_network
from rows import ROWS, SETS, Row

FIRST_ALONE = "its first network alone"
STUDENT_ALONE: Settings = {"baseline": False, "report": False, "onnx": False}
_TIMED_IMAGES = 300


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
        folder = folder_of(self.out, row.name, condition or variant) / (
            f"tuning_seed_{seed}" if self.tuning else f"seed_{seed}"
        )
        if not (folder / METRICS).is_file():
            own = merged(row.settings(self.datasets, self.out, self.tuning), {"seed": seed}, changes or {})
            if condition:
                made = folder.with_name(f"for_{folder.name}")
                place = Place(Run.stored(self.run(row, seed)), row.name, self.datasets, made)
                own = merged(own, CONDITIONS[condition][1](place), STUDENT_ALONE)
            self._lend_embeddings([*PILES] if condition == "foreign" else [row.name.partition("_")[0]], folder)
            print(train(Run.resolve(folder, merged(own, self.changes or {}))), flush=True)
        return folder

    def small(self, row: Row, seed: int = 0, changes: Settings | None = None) -> Path:
        return self.run(row, seed, changes=merged({"max_mb": 20}, changes or {}), variant="small")

    def fine_tuned(self, row: Row) -> Path:
        """The network that `--max_mb 20` chooses, fine-tuned on the labels alone as `--baseline` does it."""
        folder = folder_of(self.out, row.name, "fine_tuned") / "seed_0"
        if not (folder / BASELINE.name / METRICS).is_file():
            settings = merged(row.settings(self.datasets, self.out, False), {"max_mb": 20}, STUDENT_ALONE)
            self._lend_embeddings([row.name], folder)
            print(train(baseline_of(Run.resolve(folder, settings))), flush=True)
        return folder / BASELINE.name

    def seeded(self, row: Row) -> list[Path]:
        return [self.run(row, seed, changes=STUDENT_ALONE if seed else {}) for seed in range(self.seeds)]

    def _lend_embeddings(self, sets: list[str], folder: Path) -> None:
        """Other runs have seen many of its images. No result changes."""
        for file in (
            file for name in sets for file in self.out.glob(f"{name}*/*/cache/embeddings-*/*.safetensors")
        ):
            link([file], folder / "cache" / file.parent.name)


def accuracy(runs: Iterable[Path]) -> float:
    return mean(100 * read_json(run / METRICS)["student"]["test_accuracy"] for run in runs)


def beside(runs: Iterable[Path], model: str) -> float | None:
    """The accuracy of another model that the runs list."""
    listed = (own for run in runs for own in read_json(run / METRICS)["options"]["rows"])
    found = [100 * own["accuracy"] for own in listed if own["name"].startswith(model) and own["accuracy"]]
    return mean(found) if found else None


def students(runs: Iterable[Path]) -> str:
    names = (read_json(run / METRICS)["options"]["rows"][0]["name"] for run in runs)
    return "; ".join(dict.fromkeys(name.removeprefix("student: ").partition(",")[0] for name in names))


def mean_ms(run: Path) -> float:
    """Of its ONNX file for a test image, on one thread."""
    student, session = load_student(run), session_of(run / "student" / "student.onnx", threads=1)
    images = Run.stored(run).load_data().splits["test"].images
    inputs = [
        as_inputs(student.pixels(images[at].entry.source)[None])
        for at in np.random.default_rng(0).permutation(len(images))[:_TIMED_IMAGES]
    ]
    started = time.thread_time()
    for image in inputs:
        session.run(None, image)
    return 1000 * (time.thread_time() - started) / len(inputs)


def no_budget(bench: Bench) -> str:
    rows: list[Cells] = []
    for row in bench.rows(ROWS.values()):
        runs = bench.seeded(row)
        rows.append([row.title, f"**{accuracy(runs):.1f}**", beside(runs, FIRST_ALONE)])
    return table(["data", "fewdistill", "its first network alone"], rows)


def against_reference(bench: Bench) -> str:
    sets, float_ms = bench.rows(ROWS[name] for name in SETS), measured_cost(build_network(DINOV2_BASE)).ms
    rows = [
        [
            *(accuracy([own]) for own in (run, bench.small(row), bench.fine_tuned(row))),
            reference_accuracy(row, bench.datasets, bench.out),
            100 * mean_ms(run) / float_ms,
        ]
        for row, run in zip(sets, map(bench.run, sets), strict=True)
    ]
    titles = [*(row.title.partition(",")[0] for row in sets), "mean"]
    return table(
        ["data", "no budget", "`--max_mb 20`", "fine-tuning", "DINOv2-B", "% of its time"],
        ([title, *row] for title, row in zip(titles, [*rows, np.mean(rows, 0).tolist()], strict=True)),
    )


def small_budget(bench: Bench) -> str:
    runs = {
        row.title: [bench.small(row, seed) for seed in range(bench.seeds)] for row in bench.rows(ROWS.values())
    }
    rows: list[Cells] = [[title, students(own), f"**{accuracy(own):.1f}**"] for title, own in runs.items()]
    return table(
        ["data", "student", "fewdistill"],
        [*rows, ["mean", None, f"**{mean(map(accuracy, runs.values())):.1f}**"]],
    )


def dirty_data(bench: Bench) -> str:
    sets, rows = bench.rows(ROWS[name] for name in PILES), list[Cells]()
    for condition, (title, _) in {"": ("clean", None), **CONDITIONS}.items():
        cells = [accuracy(bench.run(row, seed, condition) for seed in range(bench.seeds)) for row in sets]
        rows.append([title, *cells, f"**{mean(cells):.1f}**"])
    return table(["data", *(row.title.partition(",")[0] for row in sets), "mean"], rows)


TABLES: dict[str, Callable[[Bench], str]] = {
    "default": no_budget,
    "reference": against_reference,
    "small": small_budget,
    "dirty": dirty_data,
}


def main() -> None:
    parser = ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--datasets", type=Path, required=True, help="holds the unpacked sets")
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"), help="finished work is reused")
    parser.add_argument("--table", choices=TABLES, default="default")
    parser.add_argument("--rows", nargs="+", choices=ROWS)
    parser.add_argument("--seeds", type=int, default=3, help="for the default, the small and the dirty table")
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
