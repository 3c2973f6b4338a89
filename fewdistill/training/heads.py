"""Teachers that are heads on the frozen networks' stored embeddings."""

from dataclasses import dataclass, replace
from typing import Self, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from datamodules import ImageDataModule
from fewdistill.runs.folder import Run
from fewdistill.runs.jobs import EMBEDDINGS, Job
from fewdistill_core.features.embeddings import BELIEFS, Embeddings
from fewdistill_core.features.extraction import Features
from fewdistill_core.fitting.probe import FittedProbe, fit_probe
from fewdistill_core.networks import Network, NetworkSpec
from fewdistill_core.networks.stored import HeadOnEmbeddings


@dataclass(frozen=True)
class StoredNetworks:
    """A run's embeddings. Their rows are training images, unlabelled ones, remixes and held-out ones."""

    specs: list[NetworkSpec]
    features: list[Features]
    probes: list[FittedProbe]
    beliefs: Tensor | None = None  # about the counted training images, where labels were corrected

    @classmethod
    def of(cls, run: Run) -> Self:
        artifact = run.artifact(EMBEDDINGS)
        networks, saved = artifact.manifest["networks"], artifact.tensors()
        numbers = range(len(networks))
        tensors = [
            {name.partition(".")[2]: tensor for name, tensor in saved.items() if name.startswith(f"{n}.")}
            for n in numbers
        ]
        return cls(
            [NetworkSpec(**network["architecture"]) for network in networks],
            [Embeddings.open(artifact.folder, number).features for number in numbers],
            list(map(FittedProbe.from_tensors, tensors)),
            saved.get(BELIEFS),
        )

    @classmethod
    def blank(cls, networks: list[Network], data: ImageDataModule, remixes: int) -> Self:
        """Of the right shapes, for checking and timing a run before its images are embedded."""
        widths, rows = [network.widths for network in networks], len(data.store.images) + remixes
        shape = len(data.splits["train"].counted), len(data.outputs)
        return cls(
            [cast(NetworkSpec, network.spec) for network in networks],
            [Features(torch.zeros(sum(depths)).half().expand(rows, -1), depths) for depths in widths],
            [FittedProbe.blank(sum(depths), *shape) for depths in widths],
        )


class Heads:
    """The teachers' networks side by side."""

    def __init__(self, run: Run, stored: StoredNetworks, data: ImageDataModule) -> None:
        self.stored, self.data = stored, data
        self.numbers = run.teachers_networks  # by backbone, among the stored ones
        self.vectors = torch.cat([stored.features[number].vectors for number in dict.fromkeys(self.numbers)], 1)

    def by_store_row(self) -> np.ndarray:
        data = self.data
        trained = np.concatenate([data.splits["train"].rows, data.unlabelled.rows])
        held_out = np.concatenate([data.splits["val"].rows, data.splits["test"].rows])
        by_row = np.zeros((len(data.store.images), self.vectors.shape[1]), np.float16)
        by_row[trained] = self.vectors[: len(trained)]
        by_row[held_out] = self.vectors[len(self.vectors) - len(held_out) :]
        return by_row

    def sample(self) -> Tensor:
        return self.vectors[: len(self.data.splits["train"])].float()

    def head(self, job: Job, outputs: int) -> HeadOnEmbeddings:
        number, order = self.numbers[job.bag % len(self.numbers)], list(dict.fromkeys(self.numbers))
        first_column = sum(
            sum(self.stored.features[earlier].widths) for earlier in order[: order.index(number)]
        )
        spec = replace(self.stored.specs[number], outputs=outputs, reads_depths=True)
        return HeadOnEmbeddings(spec, self.stored.features[number].widths, first_column)

    def fit_to_all(self, head: HeadOnEmbeddings, job: Job) -> Tensor:
        """That is the network's probe. It returns each counted image's logits from a fit without it."""
        head.body.measure(self.sample()[:, head.columns])
        head.body.adopt(*self._probe(job).probe.folded())
        return self._probe(job).held_out

    def fit(self, head: HeadOnEmbeddings, job: Job, bag: np.ndarray) -> None:
        """To its bag alone, from the depths that suit all the labels."""
        train, classes = self.data.splits["train"], len(self.data.class_names)
        rows, counts = torch.tensor(bag).unique(return_counts=True)
        labels, groups = torch.tensor(train.labels), torch.tensor(train.groups)
        if self.stored.beliefs is not None:
            labels = F.one_hot(labels, classes).float()
            labels[train.counted] = self.stored.beliefs
        features, depths = self.vectors[rows, head.columns].float(), self._probe(job).probe.depths
        head.body.measure(features)
        fitted = fit_probe(features, labels[rows], classes, head.body.widths, groups[rows], counts, depths)
        head.body.adopt(*fitted.probe.folded())

    def _probe(self, job: Job) -> FittedProbe:
        return self.stored.probes[self.numbers[job.bag % len(self.numbers)]]
