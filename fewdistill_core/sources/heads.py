"""Teachers that are heads on frozen networks, as one source that joins those networks."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from fewdistill_core.batches import Batch
from fewdistill_core.features.extraction import Features
from fewdistill_core.fitting.panel import pooled
from fewdistill_core.networks.stored import HeadOnEmbeddings
from fewdistill_core.sources.merged import MergedTeachers
from fewdistill_core.sources.merging import Merge
from fewdistill_core.sources.source import Targets, TrainingSet


def by_network(heads: Sequence[HeadOnEmbeddings]) -> list[list[int]]:
    """The numbers of the heads on each network."""
    firsts = [head.columns.start for head in heads]
    return [
        [number for number, column in enumerate(firsts) if column == first] for first in dict.fromkeys(firsts)
    ]


class MergedHeads(MergedTeachers):
    """Each network's heads vote together, with a say that their out-of-bag answers earn.

    Its maps are the merger's join of the networks' embeddings by depth, and its embedding is the last.
    """

    is_live = False

    def __init__(self, heads: Sequence[HeadOnEmbeddings], merge: Merge, classes: int) -> None:
        super().__init__(heads, merge, classes)
        self.crews, self.embedding_width = by_network(heads), self.shapes[-1].channels
        self.says = [1 / len(self.crews)] * len(self.crews)
        self.vectors = torch.empty(0)  # batches' indices are its rows

    def learn_says(self, logits: Tensor, is_unseen: Tensor, training: TrainingSet) -> None:
        """From each head's (heads, images, classes) logits, and whether its bag left each image out."""
        unseen = is_unseen.float()[..., None]
        votes = [(logits[crew] * unseen[crew]).sum(0) / unseen[crew].sum(0) for crew in self.crews]
        usable = torch.stack(votes).isfinite().all(2).all(0)
        if usable.any():
            self.says = training.task.says([vote[usable] for vote in votes], training.targets[usable])[0]
        self.out_of_bag = pooled(votes, self.says)

    def stored_features(self) -> dict[str, Features]:
        heads = (cast(HeadOnEmbeddings, self.teachers[crew[0]]) for crew in self.crews)
        return {str(head.spec): Features(self.vectors[:, head.columns], head.body.widths) for head in heads}

    def targets(self, batch: Sequence[Any]) -> Targets:
        return self(self.vectors[cast(Batch, batch).indices].to(batch[1].device))

    def forward(self, vectors: Tensor) -> Targets:
        with torch.autocast(vectors.device.type, enabled=False):
            outputs = [head(vectors.float()) for head in cast(nn.ModuleList, self.teachers)]
            votes = [
                torch.stack([outputs[n].logits[:, : self.classes] for n in crew]).float().mean(0)
                for crew in self.crews
            ]
            maps = self.merge([outputs[crew[0]].maps for crew in self.crews])
        return Targets(pooled(votes, self.says), maps[-1].flatten(1), maps)
