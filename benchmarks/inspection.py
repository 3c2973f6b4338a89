"""Inspection on bottle, tyre and kolektor, beside anomalib's PatchCore.

`--patchcore PYTHON` names an interpreter that has anomalib, whose requirements differ from ours.
`--costs` times the students on patches, and writes configs/patch_students.yaml.
"""

import json
import os
import subprocess
import sys
import time
from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
from page import Cells, table, write_table
from PIL import Image, ImageEnhance

from fewdistill.estimator.candidates import cost_here
from fewdistill.estimator.inputs import on_patches
from fewdistill.predicting.loading import open_predictor
from fewdistill.settings.overrides import CONFIGS
from fewdistill_core.files import read_json, write_json

SETS = ("bottle", "tyre", "kolektor")
ROWS = {
    "40 good images": (False, []),
    "the same, `--max_ms 60`": (False, ["--max_ms", "60"]),
    "40 good and 10 defective": (True, []),
}
MASKED = ("bottle", "kolektor")
DRIFTED = 20  # of each set's good test images
DRIFTS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "unchanged": lambda part: part,
    "10% dimmer": lambda part: ImageEnhance.Brightness(part).enhance(0.9),
    "10% brighter": lambda part: ImageEnhance.Brightness(part).enhance(1.1),
    "moved by 3%": lambda part: part.rotate(0, translate=(round(0.03 * part.width), 0), fillcolor="white"),
}
Figures = dict[str, Any]


def measured(data: Path, out: Path, has_defects: bool, flags: list[str]) -> Figures:
    if not (record := out.with_suffix(".json")).is_file():
        files = [
            file
            for file in sorted(data.glob("*/*/*"))
            if has_defects or file.parts[-3:-1] != ("train", "defective")
        ]
        rows = (f"{file},{file.parent.name},{file.parts[-3]}" for file in files)
        out.parent.mkdir(parents=True, exist_ok=True)
        out.with_suffix(".csv").write_text("\n".join(["path,label,split", *rows]))
        command = ["run", "--data", str(out.with_suffix(".csv")), "--out", str(out), "--good", "good", *flags]
        started, process = time.monotonic(), subprocess.Popen([sys.executable, "-m", "fewdistill", *command])
        _, status, usage = os.wait4(process.pid, 0)
        assert not status, command
        metrics = read_json(out / "metrics.json")
        costs = {"minutes": (time.monotonic() - started) / 60, "gb": usage.ru_maxrss / 1e6}
        figures = metrics["figures"]["test"] | {"ms": metrics["options"]["rows"][0]["ms"]}
        write_json(record, figures | costs)
    return read_json(record)


def rejected_under_drift(data: Path, run: Path) -> list[int]:
    files = sorted(data.glob("test/good/*"))
    parts = [Image.open(file).convert("RGB") for file in files[:: len(files) // DRIFTED][:DRIFTED]]
    student = open_predictor(run)
    return [
        sum(each.label != "good" for each in student.predict(map(drift, parts))) for drift in DRIFTS.values()
    ]


def overlaps(data: Path, run: Path) -> list[float]:
    """Each defective test image's intersection over union with the publishers' mask; 0 where it is missed."""
    found = []
    for prediction in open_predictor(run).predict(data / "test" / "defective", masks=True):
        assert prediction.path
        theirs = np.array(Image.open(data.with_name(f"{data.name}_masks") / f"{prediction.path.stem}.png")) > 0
        ours = np.array(prediction.mask) > 0 if prediction.mask else np.zeros_like(theirs)
        found.append(float((ours & theirs).sum() / (ours | theirs).sum()))
    return found


def row_of(title: str, sets: list[Figures]) -> Cells:
    def pooled(share: str, images: str) -> float | None:
        counts = [figures.get(images, 0) for figures in sets]
        return (
            100 * float(np.average([figures[share][0] for figures in sets], weights=counts))
            if all(counts)
            else None
        )

    aurocs = [100 * figures["auroc"] for figures in sets]
    rates = pooled("defects_missed", "defective_images"), pooled("good_rejected", "good_images")
    most = (max(figures[key] for figures in sets) if key in sets[0] else None for key in ("minutes", "gb"))
    return [title, *aurocs, mean(aurocs), *rates, round(mean(figures["ms"] for figures in sets)), *most]


def patchcore(python: str, data: Path, record: Path) -> Figures:
    if not record.is_file():
        printed = subprocess.check_output([python, Path(__file__).with_name("patchcore.py"), data], text=True)
        write_json(record, json.loads(printed.splitlines()[-1]))
    return read_json(record)


def write_costs() -> None:
    file = CONFIGS / "patch_students.yaml"
    lines = [file.read_text().partition("candidates:")[0] + "candidates:"]
    for row in on_patches():
        ms, mb = cost_here(row)
        lines.append(f"- {{name: {row.name}, size: {row.size}, blocks: null, ms: {ms:.1f}, mb: {mb:.1f}}}")
    file.write_text("\n".join([*lines, ""]))


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", type=Path)
    parser.add_argument("--out", type=Path)
    parser.add_argument("--patchcore")
    parser.add_argument("--costs", action="store_true")
    if (options := parser.parse_args()).costs:
        return write_costs()
    folders = [options.datasets.resolve() / name for name in SETS]
    results = {
        title: [measured(data, options.out / f"{data.name}_{number}", *how) for data in folders]
        for number, (title, how) in enumerate(ROWS.items())
    }
    runs = {data: options.out / f"{data.name}_0" for data in folders}
    drifted = [[data.name, *rejected_under_drift(data, run)] for data, run in runs.items()]
    write_table("benchmarks/inspection.py, on drift,", table(["data", *DRIFTS], drifted))
    masks: list[Cells] = [
        ["ours", *(100 * mean(overlaps(data, runs[data])) for data in folders if data.name in MASKED)]
    ]
    if options.patchcore:
        rivals = [
            patchcore(options.patchcore, data, options.out / f"{data.name}_patchcore.json") for data in folders
        ]
        results["PatchCore, 40 good images"] = rivals
        masks.append(["PatchCore", *(100 * rivals[SETS.index(name)]["overlap"] for name in MASKED)])
    headings = ["", *SETS, "mean", "missed %", "rejected %", "ms", "minutes", "GB"]
    write_table("benchmarks/inspection.py", table(headings, map(row_of, results, results.values())))
    return write_table("benchmarks/inspection.py, on masks,", table(["", *MASKED], masks))


if __name__ == "__main__":
    main()
