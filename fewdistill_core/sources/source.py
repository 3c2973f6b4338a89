"""The frozen networks that a student learns from."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from fewdistill_core.networks import MapShape, Network, Outputs
from fewdistill_core.sources.merging import Merge
from fewdistill_core.sources.standardise import Standardiser, measure

MEASURING_BATCH = 32


class Source(nn.Module):
    """Gives standardised maps. It stays in eval mode and takes no gradient."""

    shapes: list[MapShape]
    outputs: int

    def train(self, mode: bool = True) -> "Source":
        return super().train(False)

    def prepare(self, device: torch.device, dtype: torch.dtype, sample: Tensor) -> None:
        """Move to where training happens. `sample` holds training images, for a source that measures itself."""
        place(self, device, dtype)


class MergedTeachers(Source):
    """The merged maps H of frozen teachers; its logits are the log of their mean probabilities."""

    def __init__(self, teachers: Sequence[Network], merge: Merge, classes: int) -> None:
        super().__init__()
        self.teachers = nn.ModuleList(teachers)
        self.merge = merge
        self.shapes, self.outputs = merge.shapes, classes
        self.eval().requires_grad_(False)

    def forward(self, images: Tensor) -> Outputs:
        votes = []

        def one_teacher_at_a_time() -> Iterator[list[Tensor]]:
            for teacher in self.teachers:
                outputs = teacher(images)
                votes.append(outputs.logits[:, : self.outputs].float().log_softmax(1))
                yield outputs.maps

        with torch.autocast(images.device.type, enabled=False):
            maps = self.merge(one_teacher_at_a_time())
        return Outputs(torch.stack(votes).logsumexp(0).log_softmax(1), maps)


class External(Source):
    """The maps I of one frozen network. It has no classifier: its logits are its embeddings.

    Those are the mean of each map but the last, and then the network's own output.
    """

    def __init__(self, network: Network, with_maps: bool = True) -> None:
        super().__init__()
        self.network = network
        self.widths = [*(shape.channels for shape in network.shapes[:-1]), network.outputs]
        self.shapes, self.outputs = network.shapes if with_maps else [], sum(self.widths)
        self.standardisers = [Standardiser(shape.channels) for shape in self.shapes]
        self.registered_standardisers = nn.ModuleList(self.standardisers)
        self.eval().requires_grad_(False)

    def prepare(self, device: torch.device, dtype: torch.dtype, sample: Tensor) -> None:
        super().prepare(device, dtype, sample)
        if self.shapes:
            parts = sample.split(MEASURING_BATCH)
            measure(self.standardisers, (self.network(part.to(device)).maps for part in parts))

    def forward(self, images: Tensor) -> Outputs:
        with torch.autocast(images.device.type, enabled=False):
            found = self.network(images)
        embeddings = torch.cat([*(m.mean((2, 3)) for m in found.maps[:-1]), found.logits], 1)
        return Outputs(embeddings, [own(found.maps[depth]) for depth, own in enumerate(self.standardisers)])

    def unstandardised(self, maps: Sequence[Tensor]) -> list[Tensor]:
        return [m * own.std + own.mean for own, m in zip(self.standardisers, maps, strict=True)]


def place(frozen: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Cast frozen networks' weights once, where autocast would do it on every batch."""
    for module in frozen.modules():
        if isinstance(module, Network):
            module.body.to(dtype)
    frozen.to(device)
