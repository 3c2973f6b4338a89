"""The labelling page: what its order gains over a random one, and how quickly it answers."""

import re
import shutil
import subprocess
import sys
import time
from argparse import ArgumentParser
from pathlib import Path
from statistics import mean, median

import torch
from page import Cells, table, write_table
from playwright.sync_api import sync_playwright

from datamodules import Entry
from fewdistill.labelling.advice import advise
from fewdistill.labelling.label_file import Label, LabelFile
from fewdistill.labelling.vectors import Vectors
from fewdistill_core.features.extraction import Features
from fewdistill_core.images.reading import Reader

SETS = {
    "TrashNet": ("trashnet/train", "trashnet_tuning"),
    "DTD": ("dtd/train", "dtd_tuning"),
    "EuroSAT": ("eurosat/train",),
}
LABELS, SEEDS, PICTURES, LABELLED = 60, 5, 5000, 500


def embedded(root: Path, folders: tuple[str, ...], cache: Path) -> tuple[Vectors, list[str]]:
    files = sorted(file for folder in folders for file in (root / folder).glob("*/*"))
    entries, vectors = [Entry(file.name, "", "train", file) for file in files], Vectors(len(files))
    list(vectors.embed(entries, range(len(files)), Reader(), cache))
    return vectors, [file.parent.name for file in files]


def accuracies(vectors: Vectors, truth: list[str], seed: int) -> tuple[float, float]:
    """In the page's order and at random, on a third of the pictures that is never offered.

    The labeller is quicker than the fit, so each picture was chosen before the last label was known.
    """
    order = torch.randperm(len(truth), generator=torch.Generator().manual_seed(seed))
    scored, pile = order[: len(order) // 3], order[len(order) // 3 :]
    labels: dict[int, Label] = {}
    queue = pile[:1].tolist()
    while len(labels) < LABELS:
        is_open = ~torch.isin(pile, torch.tensor(list(labels), dtype=torch.int64))
        later = advise(vectors.networks, labels, pile[is_open], vectors.copies).queue
        row = next(row for row in queue if row not in labels)
        labels[row], queue = Label(truth[row]), later

    def accuracy(rows: list[int]) -> float:
        advice = advise(vectors.networks, {row: Label(truth[row]) for row in rows}, scored, vectors.copies)
        return 100 * mean((advice.guess(row) or ("",))[0] == truth[row] for row in scored.tolist())

    return accuracy(list(labels)), accuracy(pile[:LABELS].tolist())


def refit_seconds(vectors: Vectors, truth: list[str]) -> float:
    """The pile is made up from real vectors, whose values do not change the time."""
    rows = torch.arange(PICTURES) % len(truth)
    networks = [
        Features(real[rows] + 0.1 * torch.randn(PICTURES, 1).half(), widths)
        for real, widths in vectors.networks
    ]
    labels, seconds = {row: Label(truth[row % len(truth)]) for row in range(0, 7 * LABELLED, 7)}, []
    open_rows = torch.tensor([row for row in range(PICTURES) if row not in labels])
    for _ in range(5):
        started = time.monotonic()
        advise(networks, labels, open_rows, torch.arange(PICTURES))
        seconds.append(time.monotonic() - started)
    return median(seconds)


def page_seconds(pile: Path, out: Path) -> tuple[float, float]:
    """Until the first picture shows, and the longest wait for another while the pile is being embedded."""
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir(parents=True)
    files = sorted(pile.glob("*/*"))[::20][:LABELLED]
    LabelFile(out / "labels.csv").write({str(file.resolve()): Label(file.parent.name) for file in files})
    command = [
        sys.executable,
        "-m",
        "fewdistill",
        "label",
        "--images",
        str(pile),
        "--out",
        str(out / "labels.csv"),
    ]
    timed_key = """async () => {
        const picture = document.getElementById("picture"), started = performance.now();
        document.dispatchEvent(new KeyboardEvent("keydown", {key: "1"}));
        await picture.decode();
        await new Promise(requestAnimationFrame);
        return performance.now() - started;
    }"""
    with sync_playwright() as playwright:
        page, started = (
            playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(),
            time.monotonic(),
        )
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            assert server.stdout
            page.goto(re.findall(r"http://\S+", server.stdout.readline())[0])
            page.wait_for_function("() => document.getElementById('picture').naturalWidth > 0")
            first, waits = time.monotonic() - started, []
            for _ in range(30):
                time.sleep(1)
                waits.append(page.evaluate(timed_key) / 1000)
            server.terminate()
    return first, max(waits)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--part", choices=["order", "speed"], required=True)
    options, rows = parser.parse_args(), list[Cells]()
    if options.part == "speed":
        first, wait = page_seconds(options.datasets / "cifar10" / "train", options.out / "page")
        torch.set_num_threads(1)
        refit = refit_seconds(*embedded(options.datasets, SETS["DTD"], options.out))
        rows = [
            ["the first picture", f"{first:.1f} s"],
            ["the next picture, at worst", f"{1000 * wait:.0f} ms"],
        ]
        rows.append([f"new guesses, with {PICTURES:,} pictures and {LABELLED} labels", f"{refit:.2f} s"])
        return write_table("benchmarks/labelling.py --part speed", table(["until", "time"], rows))
    for name, folders in SETS.items():
        vectors, truth = embedded(options.datasets, folders, options.out)
        chosen, drawn = map(
            mean, zip(*(accuracies(vectors, truth, seed) for seed in range(SEEDS)), strict=True)
        )
        rows.append([name, chosen, drawn, chosen - drawn])
    return write_table(
        "benchmarks/labelling.py --part order", table(["data", "the page's order", "at random", "gain"], rows)
    )


if __name__ == "__main__":
    main()
