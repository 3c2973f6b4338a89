"""Accuracy and time under `--mean_ms`, with a quarter of DINOv2's time in float as the budget."""

import time
from argparse import ArgumentParser
from pathlib import Path
from statistics import mean

import numpy as np
from accuracy import DINOV2, Bench, accuracy, beside
from page import Cells, table, write_table

from fewdistill import load_student
from fewdistill.planning.students import usual_networks
from fewdistill.runs.folder import Run
from fewdistill_core.deploy.latency import measured_cost
from fewdistill_core.deploy.light import as_inputs, session_of
from fewdistill_core.networks import build_network
from rows import ROWS, SETS

TIMED_IMAGES = 500


def timed(run: Path) -> tuple[float, float]:
    """The percentage of test images that are passed on, and their mean milliseconds on one thread."""
    student, session = load_student(run), session_of(run / "student" / "student.onnx", threads=1)
    images = Run.stored(run).load_data().splits["test"].images
    inputs = [
        as_inputs(student.pixels(Path(str(images[at].entry.image)))[None])
        for at in np.random.default_rng(0).permutation(len(images))[:TIMED_IMAGES]
    ]
    started = time.thread_time()
    passed = [bool(session.run(None, image)[-1][0] and student.gate) for image in inputs]
    return 100.0 * mean(passed), 1000 * (time.thread_time() - started) / len(inputs)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", type=Path, required=True, help="holds the unpacked sets")
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"), help="finished work is reused")
    options = parser.parse_args()
    bench, rows = Bench(options.datasets.resolve(), options.out.resolve()), list[list[float]]()
    float_ms = measured_cost(build_network(usual_networks()[0])).ms
    for row in (ROWS[name] for name in SETS):
        run = bench.run(row, changes={"mean_ms": round(float_ms / 4, 1)}, variant="passing_on")
        passed, ms = timed(run)
        rows.append(
            [
                accuracy([bench.run(row)]),
                accuracy([run]),
                beside([run], DINOV2) or 0,
                passed,
                100 * ms / float_ms,
            ]
        )
    titles = [*(ROWS[name].title.partition(",")[0] for name in SETS), "mean"]
    cells: list[Cells] = [
        [title, *row] for title, row in zip(titles, [*rows, np.mean(rows, 0).tolist()], strict=True)
    ]
    headings = ["data", "alone", "passing on", "DINOv2", "passed on %", "% of DINOv2's time in float"]
    write_table("benchmarks/passing_on.py", table(headings, cells))


if __name__ == "__main__":
    main()
