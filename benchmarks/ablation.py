"""Each part of the default recipe against its simplest rival, on the vectors of accuracy.py's runs."""

from argparse import ArgumentParser
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean

import torch
from conditions import CONDITIONS, PILES, folder_of
from page import table, write_table
from stored_vectors import vectors_of
from torch import Tensor

from fewdistill_core.features.extraction import Features
from fewdistill_core.fitting.distillation import FitOptions, fit_heads, pseudo_labels
from fewdistill_core.fitting.ensemble import fit_ensemble, weighted_sum
from fewdistill_core.fitting.examples import Examples
from fewdistill_core.tasks import ONE_LABEL

DEFAULT = FitOptions(corrects_labels=True, self_trains=True)


@dataclass
class Stored:
    networks: list[Features]
    examples: Examples
    tests: list[Features]
    test_labels: Tensor

    @classmethod
    def of(cls, folder: Path) -> "Stored":
        data, known, tests = vectors_of(folder)
        return cls(known, data.examples(), tests, torch.tensor(data.splits["test"].labels))

    def accuracy(self, options: FitOptions = DEFAULT) -> float:
        """Of the networks' heads together."""
        ensemble = fit_ensemble(ONE_LABEL, self.networks, self.examples, options.corrects_labels)
        pseudo = pseudo_labels(ONE_LABEL, ensemble, self.networks, self.examples, options)
        heads = fit_heads(ONE_LABEL, ensemble, self.networks, self.examples, pseudo, options)
        votes = [head.logits(tests.vectors) for head, tests in zip(heads, self.tests, strict=True)]
        return 100 * (weighted_sum(votes, ensemble.weights).argmax(1) == self.test_labels).float().mean().item()


def labels_as_given(stored: Stored) -> float:
    return stored.accuracy(FitOptions(self_trains=True))


def disputed_dropped(stored: Stored) -> float:
    examples, kept = stored.examples, stored.examples.is_counted.clone()
    guesses = fit_ensemble(ONE_LABEL, stored.networks, examples).held_out.argmax(1)
    kept[examples.is_counted] = guesses == examples.targets[kept]
    return labels_as_given(replace(stored, examples=replace(examples, is_counted=kept)))


VARIANTS: dict[str, Callable[[Stored], float]] = {
    "as in the default recipe": Stored.accuracy,
    "with the labels as given": labels_as_given,
    "with disputed labels dropped": disputed_dropped,
    "without self-training": lambda stored: stored.accuracy(FitOptions(corrects_labels=True)),
    "DINOv2-S alone": lambda stored: replace(
        stored, networks=stored.networks[1:], tests=stored.tests[1:]
    ).accuracy(),
}


@torch.no_grad()
def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"), help="as accuracy.py left it")
    parser.add_argument("--seeds", type=int, default=3)
    options, columns = parser.parse_args(), {}
    for condition, (title, _) in {"": ("clean", None), **CONDITIONS}.items():
        folders = [folder_of(options.out, name, condition) for name in PILES]
        runs = [Stored.of(folder / f"seed_{seed}") for folder in folders for seed in range(options.seeds)]
        columns[title] = [mean(variant(own) for own in runs) for variant in VARIANTS.values()]
    rows = [[name, *cells] for name, *cells in zip(VARIANTS, *columns.values(), strict=True)]
    write_table("benchmarks/ablation.py", table(["the two networks", *columns], rows))


if __name__ == "__main__":
    main()
