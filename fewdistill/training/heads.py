"""Teachers that are heads on the frozen networks' stored embeddings."""

from dataclasses import dataclass, replace
from typing import Self, cast

import numpy as np
import torch
from torch import Tensor

from datamodules import ImageDataModule
from fewdistill.runs.folder import Run
from fewdistill.runs.jobs import EMBEDDINGS, Job
from fewdistill_core.networks import Network, NetworkSpec
from fewdistill_core.networks.stored import HeadOnEmbeddings
from fewdistill_core.sources.embeddings import Embeddings
from fewdistill_core.sources.probe import FittedProbe, fit_probe


@dataclass(frozen=True)
class StoredNetworks:
    """A run's embeddings. Their rows are training images, unlabelled ones, remixes and held-out ones."""

    specs: list[NetworkSpec]
    widths: list[list[int]]
    vectors: list[Tensor]
    probes: list[FittedProbe]

    @classmethod
    def of(cls, run: Run) -> Self:
        artifact = run.artifact(EMBEDDINGS)
        networks, saved = artifact.manifest["networks"], artifact.tensors()
        numbers = range(len(networks))
        tensors = [
            {name.partition(".")[2]: own for name, own in saved.items() if name.startswith(f"{n}.")}
            for n in numbers
        ]
        return cls(
            [NetworkSpec(**own["architecture"]) for own in networks],
            [own["widths"] for own in networks],
            [Embeddings.open(artifact.folder, number).vectors for number in numbers],
            list(map(FittedProbe.from_tensors, tensors)),
        )

    @classmethod
    def blank(cls, networks: list[Network], data: ImageDataModule, remixes: int) -> Self:
        """Of the right shapes, for checking and timing a run before its images are embedded."""
        widths, rows = [own.widths for own in networks], len(data.store.images) + remixes
        shape = len(data.splits["train"].counted), len(data.class_names)
        return cls(
            [cast(NetworkSpec, network.spec) for network in networks],
            widths,
            [torch.zeros(sum(own), dtype=torch.float16).expand(rows, -1) for own in widths],
            [FittedProbe.blank(sum(own), *shape) for own in widths],
        )


class Heads:
    """The teachers' networks side by side."""

    def __init__(self, run: Run, stored: StoredNetworks, data: ImageDataModule) -> None:
        self.stored, self.data = stored, data
        self.numbers = run.teachers_networks  # by backbone, among the stored ones
        self.vectors = torch.cat([stored.vectors[number] for number in dict.fromkeys(self.numbers)], 1)

    def by_store_row(self) -> np.ndarray:
        data = self.data
        trained = np.concatenate([data.splits["train"].rows, data.unlabelled.rows])
        held_out = np.concatenate([data.splits["val"].rows, data.splits["test"].rows])
        found = np.zeros((len(data.store.images), self.vectors.shape[1]), np.float16)
        found[trained], found[held_out] = (
            self.vectors[: len(trained)],
            self.vectors[len(self.vectors) - len(held_out) :],
        )
        return found

    def sample(self) -> Tensor:
        return self.vectors[: len(self.data.splits["train"])].float()

    def head(self, job: Job, outputs: int) -> HeadOnEmbeddings:
        number, order = self.numbers[job.bag % len(self.numbers)], list(dict.fromkeys(self.numbers))
        first_column = sum(sum(self.stored.widths[earlier]) for earlier in order[: order.index(number)])
        spec = replace(self.stored.specs[number], outputs=outputs, reads_depths=True)
        return HeadOnEmbeddings(spec, self.stored.widths[number], first_column)

    def fit(self, head: HeadOnEmbeddings, job: Job, bag: np.ndarray) -> None:
        """To its bag alone, from the depths that suit all the labels."""
        train, depths = (
            self.data.splits["train"],
            self.stored.probes[self.numbers[job.bag % len(self.numbers)]].probe.depths,
        )
        rows, counts = torch.tensor(bag).unique(return_counts=True)
        features, (labels, groups) = (
            self.vectors[rows, head.columns].float(),
            (torch.tensor(own)[rows] for own in (train.labels, train.groups)),
        )
        head.body.measure(features)
        fitted = fit_probe(
            features, labels, len(self.data.class_names), head.body.widths, groups, counts, depths
        )
        head.body.adopt(*fitted.probe.folded())
