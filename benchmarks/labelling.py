"""The labelling page: what its order gains over a random one, and how quickly it answers."""

import re
import shutil
import subprocess
import sys
import time
from argparse import ArgumentParser
from collections.abc import Iterable
from pathlib import Path
from statistics import mean, median

import numpy as np
import torch
from page import Cells, table, write_table
from playwright.sync_api import sync_playwright
from torch import Tensor

from datamodules import Entry
from datamodules.entries import AT_RANDOM, PICKED, UNLABELLED
from fewdistill.labelling.advice import advise
from fewdistill.labelling.journal import Label
from fewdistill.labelling.label_file import LabelFile
from fewdistill.labelling.order import in_turn, random_sample
from fewdistill.labelling.vectors import Vectors
from fewdistill_core.answers import Answers, Share
from fewdistill_core.features.extraction import Features
from fewdistill_core.fitting.distillation import FitOptions, out_of_fold_without
from fewdistill_core.fitting.ensemble import fit_ensemble, weighted_sum
from fewdistill_core.fitting.examples import Examples
from fewdistill_core.images.reading import Reader
from fewdistill_core.tasks import ONE_LABEL

SETS = {
    "TrashNet": ("trashnet/train", "trashnet_tuning"),
    "DTD": ("dtd/train", "dtd_tuning"),
    "EuroSAT": ("eurosat/train",),
}
LABELS, SEEDS, PICTURES, LABELLED = 60, 30, 5000, 500


def embedded(root: Path, folders: tuple[str, ...], cache: Path) -> tuple[Vectors, list[str]]:
    files = sorted(file for folder in folders for file in (root / folder).glob("*/*"))
    entries, vectors = [Entry(file.name, "", "train", file) for file in files], Vectors(len(files))
    list(vectors.embed(entries, range(len(files)), Reader(), cache))
    return vectors, [file.parent.name for file in files]


def labelled(vectors: Vectors, truth: list[str], unlabelled: Tensor) -> dict[int, Label]:
    """Label some of those pictures in the page's order.

    The labeller is quicker than the fit, so each picture was chosen before the last label was known.
    """
    sample, labels, picked = sample_of(unlabelled), dict[int, Label](), list[int]()
    while len(labels) < LABELS:
        later = advise(
            vectors.networks, labels, without(unlabelled, labels), vectors.copies, sample=sample
        ).queue
        picks, draws = ([row for row in rows if row not in labels] for rows in (picked, sample))
        row = next(in_turn(picks, draws, labels))
        labels[row], picked = Label(truth[row], False, AT_RANDOM if row in sample else PICKED), later
    return labels


def sample_of(unlabelled: Tensor) -> list[int]:
    entries = [Entry(str(place), "", UNLABELLED, Path()) for place in range(len(unlabelled))]
    return unlabelled[random_sample(entries)].tolist()


def without(rows: Tensor, others: Iterable[int]) -> Tensor:
    return rows[~torch.isin(rows, torch.tensor(list(others), dtype=torch.int64))]


def trial(vectors: Vectors, truth: list[str], seed: int) -> list[float]:
    """The accuracies in the page's order and at random, and then whether each interval covers the true one.

    The truth is on a third of the pictures that is never offered. A run's figures are those of its fit.
    """
    order = torch.randperm(len(truth), generator=torch.Generator().manual_seed(seed))
    scored, unlabelled = order[: len(order) // 3], order[len(order) // 3 :]

    def on_page(labels: dict[int, Label]) -> tuple[float, Share | None]:
        advice = advise(vectors.networks, labels, scored, vectors.copies)
        return mean((advice.guess(row) or ("",))[0] == truth[row] for row in scored.tolist()), advice.accuracy

    def in_run(labels: dict[int, Label]) -> tuple[float, Share]:
        rows, (classes, numbers) = (
            torch.tensor(list(labels)),
            np.unique([own.name for own in labels.values()], return_inverse=True),
        )
        networks, targets = [features.at(rows) for features in vectors.networks], torch.tensor(numbers)
        examples, options = (
            Examples.labelled(len(classes), targets, targets, vectors.copies[rows]),
            FitOptions(True),
        )
        is_guess, is_random = torch.tensor(
            [(own.is_guess, own.offered == AT_RANDOM) for own in labels.values()]
        ).T
        ensemble = fit_ensemble(ONE_LABEL, networks, examples, True)
        guesses = classes[ensemble.logits([features.at(scored) for features in vectors.networks]).argmax(1)]
        kept, logits = out_of_fold_without(is_guess, ONE_LABEL, networks, examples, options).where(is_random)
        estimate = Answers.of(weighted_sum(logits, ensemble.weights), targets[kept]).accuracy
        return float(np.mean(guesses == np.array(truth)[scored])), estimate

    labels = labelled(vectors, truth, unlabelled)
    advice = advise(
        vectors.networks, labels, without(without(unlabelled, labels), sample_of(unlabelled)), vectors.copies
    )
    accepted = labels | {
        row: Label(name, True, PICKED) for name in advice.classes for row in advice.surest(name)[:24]
    }
    outcomes = [judge(own) for judge in (on_page, in_run) for own in (labels, accepted)]
    at_random = on_page({row: Label(truth[row]) for row in unlabelled[:LABELS].tolist()})[0]
    return [
        outcomes[0][0],
        at_random,
        *(bool(share and share.low <= true <= share.high) for true, share in outcomes),
    ]


def refit_seconds(vectors: Vectors, truth: list[str]) -> float:
    """The unlabelled pictures are made up from real vectors, whose values do not change the time."""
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


def page_seconds(unlabelled: Path, out: Path) -> tuple[float, float]:
    """Until the first picture shows, and the longest wait for another while the rest are being embedded."""
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir(parents=True)
    files = sorted(unlabelled.glob("*/*"))[::20][:LABELLED]
    LabelFile(out / "labels.csv").write({str(file.resolve()): Label(file.parent.name) for file in files})
    command = [
        sys.executable,
        "-m",
        "fewdistill",
        "label",
        "--images",
        str(unlabelled),
        "--out",
        str(out / "labels.csv"),
    ]
    timed_key = """async () => {
        const started = performance.now();
        document.dispatchEvent(new KeyboardEvent("keydown", {key: "1"}));
        await document.getElementById("picture").decode();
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
        chosen, drawn, *covered = np.sum([trial(vectors, truth, seed) for seed in range(SEEDS)], 0).tolist()
        rows.append([name, *(100 * own / SEEDS for own in (chosen, drawn, chosen - drawn)), *map(int, covered)])
    headings = ["data", "the page's order", "at random", "gain", "page", "with guesses", "run", "with guesses"]
    return write_table("benchmarks/labelling.py --part order", table(headings, rows))


if __name__ == "__main__":
    main()
