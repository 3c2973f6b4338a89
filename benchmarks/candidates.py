"""The default recipe's student beside every frozen candidate within its budget, on the test images."""

from argparse import ArgumentParser
from pathlib import Path
from statistics import mean

import numpy as np
import torch
from accuracy import Bench, accuracy
from page import Cells, table, write_table

from datamodules import ImageDataModule
from datamodules.whole_images import WholeImages
from fewdistill.planning.students import Candidate, shipped
from fewdistill.runs.folder import Run
from fewdistill_core.features.extraction import Embedder, Features
from fewdistill_core.fitting.fit import fit
from fewdistill_core.networks import build_network, freeze
from rows import ROWS, SETS


@torch.no_grad()
def frozen_accuracy(candidate: Candidate, by_seed: list[ImageDataModule]) -> float:
    network = freeze(build_network(candidate.spec(), pretrained=True))
    embedder = Embedder(network, torch.device("cpu"), torch.float32)

    def features(data: ImageDataModule, split: str) -> Features:
        images = data.splits[split].images
        whole = WholeImages(None, images, candidate.input, data.reader)
        return embedder.features(whole.batches(np.arange(len(images)), data.batch_size))

    def percent_right(data: ImageDataModule) -> float:
        panel = fit(data.task, [features(data, "train")], data.splits["train"].examples()).panel
        guesses = panel.probes[0].probe(features(data, "test").vectors).argmax(1).numpy()
        return 100 * float(np.mean(guesses == data.splits["test"].labels))

    return mean(map(percent_right, by_seed))


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", type=Path, required=True, help="holds the unpacked sets")
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"), help="finished work is reused")
    parser.add_argument("--seeds", type=int, default=3)
    options, (budget, candidates) = parser.parse_args(), shipped()
    bench, rows = Bench(options.datasets.resolve(), options.out.resolve(), options.seeds), list[Cells]()
    fitting = [candidate for candidate in candidates if candidate.ms <= budget.ms and candidate.mb <= budget.mb]
    for row in (ROWS[name] for name in SETS):
        runs = bench.seeded(row)
        by_seed = [Run.stored(run).load_data() for run in runs]
        accuracies = {candidate.title: frozen_accuracy(candidate, by_seed) for candidate in fitting}
        best = max(accuracies, key=accuracies.__getitem__)
        rows.append([row.title.partition(",")[0], accuracy(runs), accuracies[best], best])
    write_table("benchmarks/candidates.py", table(["data", "student", "best frozen", "which is"], rows))


if __name__ == "__main__":
    main()
