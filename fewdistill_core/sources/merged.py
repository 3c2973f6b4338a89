"""The teachers as one source."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from fewdistill_core.networks import Network
from fewdistill_core.sources.merging import Merge
from fewdistill_core.sources.source import Source, Targets, TrainingSet


class MergedTeachers(Source):
    """The merged maps H of frozen teachers; its logits are the log of their mean probabilities."""

    name = "merged"

    def __init__(
        self, teachers: Sequence[Network], merge: Merge, classes: int, out_of_bag: Tensor | None = None
    ) -> None:
        super().__init__()
        self.teachers = nn.ModuleList(teachers)
        self.merge, self.out_of_bag = merge, out_of_bag
        self.shapes, self.classes = merge.shapes, classes
        self.eval().requires_grad_(False)

    def held_out(self, training: TrainingSet) -> Tensor | None:
        return self.out_of_bag

    def forward(self, images: Tensor) -> Targets:
        votes = []

        def one_teacher_at_a_time() -> Iterator[list[Tensor]]:
            for teacher in self.teachers:
                outputs = teacher(images)
                votes.append(outputs.logits[:, : self.classes].float().log_softmax(1))
                yield outputs.maps

        with torch.autocast(images.device.type, enabled=False):
            maps = self.merge(one_teacher_at_a_time())
        return Targets(torch.stack(votes).logsumexp(0).log_softmax(1), maps=maps)
