"""The default recipe beside its frozen probe, fine-tuning and DINOv2. It writes the table in docs/results.md.

Further flags are `fewdistill run`'s, for every run; the table is then only printed.
"""

import re
import shutil
import sys
from argparse import ArgumentParser
from pathlib import Path
from statistics import mean

from fewdistill.exits import exit_status
from fewdistill.runs.folder import Run
from fewdistill.runs.jobs import EMBEDDINGS
from fewdistill.runs.results import METRICS
from fewdistill.settings.flags import parse_flags
from fewdistill.settings.overrides import Settings, merged
from fewdistill.training.pipeline import train
from fewdistill_core.artifacts import is_finished
from fewdistill_core.files import read_json
from rows import ROWS, Row

PAGE = Path(__file__).parents[1] / "docs" / "results.md"
TABLE = re.compile(r"(?<=<!-- benchmarks/accuracy.py writes this table -->\n\n)(\|.*\n)*")
COLUMNS = {
    "the same, frozen": "frozen",
    "the same by fine-tuning": "fine-tuning",
    "facebook/dinov2-small": "DINOv2",
}


def measured(row: Row, seed: int, datasets: Path, out: Path, changes: Settings, tuning: bool) -> Path:
    folder = out / row.name / f"{'tuning_' * tuning}seed_{seed}"
    if not (folder / METRICS).is_file():
        run = Run.resolve(folder, merged(row.settings(datasets, out, tuning), {"seed": seed}, changes))
        _borrow_embeddings(row, out, folder / EMBEDDINGS.name)
        print(train(run), flush=True)
    return folder


def _borrow_embeddings(row: Row, out: Path, own: Path) -> None:
    """Another run on the dataset has seen its test images. The job keeps what holds, and no result changes."""
    alike = (out / other.name for other in ROWS.values() if other.dataset == row.dataset)
    found = [each for folder in alike for each in folder.glob(f"*/{EMBEDDINGS.name}") if is_finished(each)]
    if found and not own.exists():
        shutil.copytree(max(found, key=lambda each: each.parents[1] == own.parents[1]), own)


def table_row(row: Row, folders: list[Path]) -> str:
    runs = [read_json(folder / METRICS) for folder in folders]
    ours = [100 * run["student"]["test_accuracy"] for run in runs]
    models = [model for run in runs for model in (run["options"] or {}).get("rows", [])]
    others = (
        [100 * m["accuracy"] for m in models if m["name"].startswith(name) and m["accuracy"]]
        for name in COLUMNS
    )
    cells = [f"{mean(own):.1f}" if own else "" for own in others]
    students = dict.fromkeys(m["name"].removeprefix("student: ") for m in models if m["kind"] == "student")
    if row.target and mean(ours) < row.target:
        print(f"{row.name} MISSES its target of {row.target}: {mean(ours):.1f}", file=sys.stderr)
    return (
        f"| {row.title} | {'; '.join(students)} | {len(runs)} | **{mean(ours):.1f}** | {' | '.join(cells)} |\n"
    )


def main() -> None:
    parser = ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--datasets", type=Path, required=True, help="holds the unpacked sets")
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"), help="finished work is reused")
    for_cpu = [row.name for row in ROWS.values() if not row.needs_gpu]
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=for_cpu)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--tuning", action="store_true", help="score on the tuning images instead")
    options, flags = parser.parse_known_args()
    places = options.datasets.resolve(), options.out.resolve()
    table = f"| data | student | seeds | fewdistill | {' | '.join(COLUMNS.values())} |\n{'| --- ' * 7}|\n"
    for row in map(ROWS.__getitem__, options.rows):
        folders = [
            measured(row, seed, *places, parse_flags(flags), options.tuning) for seed in range(options.seeds)
        ]
        table += table_row(row, folders)
    print(table)
    if options.rows == for_cpu and not (flags or options.tuning):
        PAGE.write_text(TABLE.sub(lambda _: table, PAGE.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    sys.exit(exit_status(main))
