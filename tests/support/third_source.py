"""A source of the user's own: each image's mean colour, and the class whose mean colour is nearest."""

import torch

from fewdistill_core.sources import Source, Targets
from lightning_modules import MetaDistiller


class MeanColour(Source):
    name = "mean_colour"
    embedding_width = 3

    def __init__(self, classes):
        super().__init__()
        self.classes = classes
        self.register_buffer("centres", torch.zeros(classes, 3))

    def forward(self, images):
        colours = images.mean((2, 3))
        return Targets(logits=-torch.cdist(colours, self.centres), embedding=colours)

    def held_out(self, training):
        colours = torch.cat([images.mean((2, 3)) for images in training.images()])
        members = torch.nn.functional.one_hot(training.labels).float()
        sums, sizes = members.T @ colours, members.sum(0)
        self.centres = sums / sizes[:, None]
        without_own = (sums - members[..., None] * colours[:, None]) / (sizes - members)[..., None]
        return -(without_own - colours[:, None]).norm(dim=2)


class WithMeanColour(MetaDistiller):
    def extra_sources(self):
        return [MeanColour(self.classes)]
