"""Each part of the default recipe against its simplest rival, on the embeddings that accuracy.py's runs stored.

Only the student's head is fitted, so it takes minutes. It writes its table in docs/results.md.
"""

from argparse import ArgumentParser
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean

import torch
from conditions import CONDITIONS, PILES, folder_of
from page import table, write_table
from torch import Tensor

from fewdistill.runs.folder import Run
from fewdistill.training.heads import StoredNetworks
from fewdistill_core.bags import draw_bag
from fewdistill_core.features.extraction import Features
from fewdistill_core.fitting.examples import Examples
from fewdistill_core.fitting.fit import Fit, Recipe, fit
from fewdistill_core.fitting.head import regress
from fewdistill_core.fitting.image_weights import learn_image_weights
from fewdistill_core.fitting.probe import fit_probe
from fewdistill_core.scores import left_out
from fewdistill_core.tasks import ONE_LABEL

BAGS, DEFAULT = 20, Recipe(corrects=True, self_trains=True)


@dataclass
class Stored:
    networks: list[Features]  # DINOv2's, the student's, and any others
    examples: Examples
    tests: Tensor  # the student's embeddings
    test_labels: Tensor

    @classmethod
    def of(cls, folder: Path) -> "Stored":
        run = Run.stored(folder)
        data, stored = run.load_data(), StoredNetworks.of(run)
        examples, tests = data.examples(run.student.remixes), torch.tensor(data.splits["test"].labels)
        networks = [Features(vectors[: len(examples)].float(), widths) for vectors, widths in stored.features]
        return cls(networks, examples, stored.features[1].vectors[-len(tests) :].float(), tests)

    def fitted(
        self, recipe: Recipe = DEFAULT, networks: int | None = None, answers: Tensor | None = None
    ) -> Fit:
        return fit(ONE_LABEL, self.networks[:networks], self.examples, recipe, self.networks[1], answers)

    def accuracy(self, fitted: Fit) -> float:
        assert fitted.head
        return (
            100
            * (fitted.head(fitted.head.standardised(self.tests)).argmax(1) == self.test_labels)
            .float()
            .mean()
            .item()
        )


def default(stored: Stored) -> Fit:
    return stored.fitted()


def labels_as_given(stored: Stored) -> Fit:
    return stored.fitted(Recipe(self_trains=True))


def disputed_dropped(stored: Stored) -> Fit:
    examples, kept = stored.examples, stored.examples.is_counted.clone()
    kept[examples.is_counted] = stored.fitted(Recipe()).panel.held_out.argmax(1) == examples.targets[kept]
    return labels_as_given(replace(stored, examples=replace(examples, is_counted=kept)))


def no_self_training(stored: Stored) -> Fit:
    return stored.fitted(Recipe(corrects=True))


def one_network(stored: Stored) -> Fit:
    return stored.fitted(networks=1)


def bags(own: Stored) -> Fit:
    rows, panel = own.examples.is_counted.nonzero()[:, 0], own.fitted().panel
    labels, groups = own.examples.targets[rows], own.examples.groups[rows]
    targets = labels if panel.beliefs is None else panel.beliefs
    votes, out_of_bag = [], []
    for number, (network, whole) in enumerate(zip(own.networks, panel.probes, strict=True)):
        drawn = [
            torch.tensor(draw_bag(labels.numpy(), 0, bag, groups=groups.numpy()))
            for bag in range(number, BAGS, len(own.networks))
        ]
        heads = [
            fit_probe(
                network.vectors[rows[at]],
                targets[at],
                own.examples.outputs,
                network.widths,
                groups[at],
                counts,
                whole.probe.depths,
            )
            for at, counts in (bag.unique(return_counts=True) for bag in drawn)
        ]
        logits, unseen = (
            torch.stack([head.probe(network.vectors) for head in heads]),
            left_out(drawn, groups)[..., None],
        )
        votes.append(logits.mean(0))
        out_of_bag.append((logits[:, rows] * unseen).sum(0) / unseen.sum(0))
    usable = torch.stack(out_of_bag).isfinite().all(2).all(0)
    says = ONE_LABEL.says([vote[usable] for vote in out_of_bag], targets[usable])[0]
    return own.fitted(answers=torch.einsum("s,sic->ic", torch.tensor(says), torch.stack(votes)))


def meta_network(stored: Stored) -> Fit:
    _, answers, head = fitted = stored.fitted()
    assert head and answers is not None
    standardised = head.standardised(stored.networks[1].vectors)
    weights, shifts = learn_image_weights(
        ONE_LABEL, stored.networks, stored.examples, DEFAULT, standardised, head.penalty
    )
    regress(head.linear, standardised, answers + shifts, stored.examples.weights * weights, head.penalty)
    return fitted


VARIANTS: dict[str, Callable[[Stored], Fit]] = {
    "the default recipe": default,
    "with the labels as given": labels_as_given,
    "with disputed labels dropped": disputed_dropped,
    "without self-training": no_self_training,
    "with DINOv2 alone, and no merger": one_network,
    "with twenty bags in place of a head on each network": bags,
    "with a meta-network in place of fixed weights": meta_network,
}


@torch.no_grad()
def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"), help="as accuracy.py left it")
    parser.add_argument("--seeds", type=int, default=1)
    options, columns = parser.parse_args(), {}
    for condition, (title, _) in {"": ("clean", None), **CONDITIONS}.items():
        folders = [folder_of(options.out, name, condition) for name in PILES]
        runs = [Stored.of(folder / f"seed_{seed}") for folder in folders for seed in range(options.seeds)]
        columns[title] = [mean(own.accuracy(variant(own)) for own in runs) for variant in VARIANTS.values()]
    rows = [[name, *cells] for name, *cells in zip(VARIANTS, *columns.values(), strict=True)]
    write_table("benchmarks/ablation.py", table(["the head alone", *columns], rows))


if __name__ == "__main__":
    main()
