"""Each part of the default recipe against its simplest rival, on the embeddings that accuracy.py's runs stored.

Only the student's head is fitted, so it takes minutes. It writes its table in docs/results.md.
"""

import copy
from argparse import ArgumentParser
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import mean
from typing import cast

import torch
from conditions import CONDITIONS, PILES, folder_of
from page import table, write_table
from torch import Tensor

from fewdistill.runs.folder import Run
from fewdistill.training.heads import StoredNetworks
from fewdistill_core.bags import draw_bag
from fewdistill_core.batches import NO_LABEL
from fewdistill_core.losses import Lesson
from fewdistill_core.losses.closed_form import fit_to_answers, usual_weights
from fewdistill_core.losses.cross_validation import Folds
from fewdistill_core.losses.image_weights import learn_image_weights
from fewdistill_core.networks import Outputs
from fewdistill_core.networks.head import DepthHead
from fewdistill_core.scores import left_out
from fewdistill_core.sources import TrainingSet
from fewdistill_core.sources.calibration import calibrating_factors
from fewdistill_core.sources.label_noise import as_probabilities
from fewdistill_core.sources.panel import Panel
from fewdistill_core.sources.probe import fit_probe
from fewdistill_core.sources.source import StoredVectors
from fewdistill_core.sources.weighing import Weighing

BAGS = 20
Answers = tuple[Tensor, Tensor | float]  # the logits for every image, and its weight


@dataclass
class Stored:
    networks: list[StoredVectors]  # DINOv2's, the student's, and any others
    training: TrainingSet
    tests: Tensor  # the student's embeddings
    test_labels: Tensor

    @classmethod
    def of(cls, folder: Path) -> "Stored":
        run = Run.stored(folder)
        data, stored = run.load_data(), StoredNetworks.of(run)
        data.feed.remixes, data.feed.corrects = run.settings["meta_distiller"]["remixes"], True
        training, tests = data.training_set(), torch.tensor(data.splits["test"].labels)
        networks = [
            StoredVectors("", own[: len(cast(Tensor, training.lineage))].float(), widths)
            for own, widths in zip(stored.vectors, stored.widths, strict=True)
        ]
        return cls(networks, training, stored.vectors[1][-len(tests) :].float(), tests)

    @property
    def labelled(self) -> tuple[Tensor, Tensor, Tensor]:
        """Their rows, labels and groups."""
        return cast(Tensor, self.training.rows), self.training.labels, cast(Tensor, self.training.groups)

    @cached_property
    def classes(self) -> int:
        return int(self.training.labels.max()) + 1

    @cached_property
    def labels(self) -> Tensor:
        labels = torch.full((len(self.networks[0].vectors),), NO_LABEL)
        return labels.index_put((self.labelled[0],), self.training.labels)

    @cached_property
    def head(self) -> DepthHead:
        head = DepthHead(self.networks[1].widths, self.classes)
        head.measure(self.networks[1].vectors)
        return head

    @cached_property
    def panel(self) -> Panel:
        return self.fitted(self.networks, corrects=True)

    @cached_property
    def folds(self) -> Folds:
        embeddings, rows = self.head.standardised(self.networks[1].vectors), torch.arange(len(self.labels))
        lesson = Lesson(self.labels, Outputs(embeddings, [], embeddings), {}, Weighing({}, {}), {}, {}, rows)
        return Folds(self.head, lesson, self.training, self.networks, self_trains=True)

    def fitted(
        self, networks: list[StoredVectors], corrects: bool, kept: Tensor | slice = slice(None)
    ) -> Panel:
        rows, labels, groups = (own[kept] for own in self.labelled)
        return Panel.fit(networks, rows, labels, groups, self.classes, corrects)

    def votes(self, panel: Panel) -> Tensor:
        return panel.votes(self.networks[: len(panel.probes)], torch.arange(len(self.labels))).sum(0)

    def pooled(self, panel: Panel, votes: Tensor | None = None) -> Tensor:
        """After any self-training, on that panel's networks."""
        folds = copy.copy(self.folds)
        folds.networks = folds.networks[: len(panel.probes)]
        fold = self.folds.whole._replace(panel=panel)
        return folds.improved(fold, self.votes(panel) if votes is None else votes)

    def accuracy(self, logits: Tensor, factors: Tensor | float) -> float:
        embeddings = self.head.standardised(self.networks[1].vectors)
        fit_to_answers(self.head, embeddings, logits, usual_weights(self.labels) * factors)
        return (
            100
            * (self.head(self.head.standardised(self.tests)).argmax(1) == self.test_labels)
            .float()
            .mean()
            .item()
        )


def default(own: Stored) -> Answers:
    return own.pooled(own.panel), 1


def labels_as_given(own: Stored) -> Answers:
    return own.pooled(own.fitted(own.networks, corrects=False)), 1


def disputed_dropped(own: Stored) -> Answers:
    agreed = own.fitted(own.networks, corrects=False).held_out.argmax(1) == own.training.labels
    return own.pooled(own.fitted(own.networks, False, agreed)), 1


def no_self_training(own: Stored) -> Answers:
    return own.votes(own.panel), 1


def one_network(own: Stored) -> Answers:
    return own.pooled(own.fitted(own.networks[:1], corrects=True)), 1


def bags(own: Stored) -> Answers:
    rows, labels, groups = own.labelled
    targets = as_probabilities(labels, own.panel.beliefs, own.classes)
    votes, out_of_bag = [], []
    for number, (network, whole) in enumerate(zip(own.networks, own.panel.probes, strict=True)):
        drawn = [
            torch.tensor(draw_bag(labels.numpy(), 0, bag, groups=groups.numpy()))
            for bag in range(number, BAGS, len(own.networks))
        ]
        heads = [
            fit_probe(
                network.vectors[rows[at]],
                targets[at],
                own.classes,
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
    says = calibrating_factors([vote[usable] for vote in out_of_bag], targets[usable])[0]
    return own.pooled(own.panel, torch.einsum("s,sic->ic", torch.tensor(says), torch.stack(votes))), 1


def meta_network(own: Stored) -> Answers:
    weights, shifts = learn_image_weights(own.folds)
    return default(own)[0] + shifts, weights


VARIANTS: dict[str, Callable[[Stored], Answers]] = {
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
        columns[title] = [mean(own.accuracy(*variant(own)) for own in runs) for variant in VARIANTS.values()]
    rows = [[name, *cells] for name, *cells in zip(VARIANTS, *columns.values(), strict=True)]
    write_table("benchmarks/ablation.py", table(["the head alone", *columns], rows))


if __name__ == "__main__":
    main()
