"""What every DataModule hands to the stages: bags, batches and whole images."""

import copy
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from datamodules.loaders import EvaluationBatches, Feed, Members, Pixels, TrainingBatches
from datamodules.loading import LabelledImages
from datamodules.whole_images import WholeImages
from fewdistill_core.bags import draw_bag, repeats
from fewdistill_core.fitting.examples import Examples
from fewdistill_core.images.remix import Remixes
from fewdistill_core.images.sizes import Size, images_at_once
from fewdistill_core.scores import left_out
from fewdistill_core.seeding import generator
from fewdistill_core.sources import TrainingSet

_SAMPLE_IMAGES = 256


class ImageDataModule(LabelledImages):
    """Labelled images. A subclass says which there are, in `list_images`."""

    feed = Feed()
    _pixels: Pixels | None = None

    @property
    def images_at_once(self) -> int:
        """The batch size where no step is taken."""
        return images_at_once(self.image_size, self.batch_size)

    def feeding(self, feed: Feed) -> Self:
        """Return a copy whose training batches follow `feed`. It shares the images, and has no Trainer yet."""
        self.load()
        fed = copy.copy(self)
        fed.feed, fed.trainer = feed, None
        return fed

    def bag(
        self,
        number: int,
        size: float = 1.0,
        weights: np.ndarray | None = None,
        labels: np.ndarray | None = None,
    ) -> Self:
        """Return a copy that trains on one bootstrap bag, and validates on the images that it leaves out."""
        self.load()
        train = self.splits["train"]
        drawn = draw_bag(train.labels, self.seed, number, size, weights, train.groups)
        return self.feeding(Feed(f"teacher {number}", drawn, labels))

    def out_of_bag(self) -> np.ndarray:
        """The training images by which the bag's teacher can be judged."""
        assert self.feed.bag is not None, "Only a bag leaves images out"
        train = self.splits["train"]
        is_unseen = left_out([torch.tensor(self.feed.bag)], torch.tensor(train.groups))[0]
        return np.intersect1d(is_unseen.nonzero(), train.counted)

    def sample(self) -> Tensor:
        """Some training images as they are, for measuring the statistics of feature maps."""
        self.load()
        rows = generator(self.seed, "sample").permutation(self.splits["train"].rows)[
            : _SAMPLE_IMAGES * self.images_at_once // self.batch_size
        ]
        return Pixels(self.store.pixels, torch.device("cpu")).images(rows)

    def whole_images(self, size: Size, unlabelled: bool = False, remixes: int = 0) -> WholeImages:
        """The training images and, with `unlabelled`, the unlabelled and so many remixes, in that order."""
        images = self.splits["train"].images + (self.unlabelled.images if unlabelled else [])
        return WholeImages(self.store, images, size, self.reader, self.remixes(remixes) if remixes else None)

    def held_out_images(self, size: Size) -> WholeImages:
        """The validation images, and then the test images."""
        return WholeImages(
            self.store, self.splits["val"].images + self.splits["test"].images, size, self.reader
        )

    def training_set(self, corrected_labels: Tensor | None = None) -> TrainingSet:
        """Return the training images and labels, by which sources are weighed."""
        counted = self.splits["train"].counted
        train = self.splits["train"].among(counted)
        images = partial(self.whole_images(self.image_size).batches, counted, self.batch_size)
        return TrainingSet(
            torch.tensor(train.targets), images, torch.tensor(train.groups), corrected_labels, self.task
        )

    def examples(self, remixes: int = 0) -> Examples:
        """By batches' indices: the training images, the unlabelled ones, and so many remixes."""
        train, parents = self.splits["train"], torch.tensor(self.remixes(remixes).pairs)
        return train.examples().extended(
            torch.tensor(train.counted), len(self.unlabelled), parents, self.task.unknown
        )

    def train_dataloader(self) -> TrainingBatches:
        examples = self.members("train", self.feed.bag, self.feed.labels)
        if self.feed.unlabelled:
            examples = examples.extended(
                self.unlabelled.rows, self.remixes(self.feed.remixes), self.task.unknown
            )
        return TrainingBatches(
            examples, self.augmentation, self.seed, self.feed, lambda: self.trainer, self.balance
        )

    def val_dataloader(self) -> EvaluationBatches:
        if self.feed.bag is None:
            return self._shuffled("val", np.arange(len(self.splits["val"])))
        return self._shuffled("train", self.out_of_bag())

    def test_dataloader(self) -> EvaluationBatches:
        return self._shuffled("test", np.arange(len(self.splits["test"])))

    def predict_dataloader(self) -> EvaluationBatches:
        """The test images, in the order of `splits["test"]`."""
        return self.evaluation_batches("test")

    def _shuffled(self, split: str, positions: np.ndarray) -> EvaluationBatches:
        """In a fixed order whose first batches hold every class, as a Trainer may take only those."""
        return self.evaluation_batches(split, generator(self.seed, "evaluation").permutation(positions))

    def evaluation_batches(self, split: str, positions: np.ndarray | None = None) -> EvaluationBatches:
        """Return a loader of a split's images, without augmentation."""
        members = replace(self.members(split, positions), batch_size=self.images_at_once)
        return EvaluationBatches(members, self.centre_crop, self.splits[split].copies)

    def members(
        self, name: str, members: np.ndarray | None = None, labels: np.ndarray | None = None
    ) -> Members:
        self.load()
        split, trainer = self.splits[name], self.trainer
        device = trainer.strategy.root_device if trainer else torch.device("cpu")
        if self._pixels is None or self._pixels.device != device:
            self._pixels = Pixels(self.store.pixels, device)
        return Members(
            self._pixels,
            split.rows,
            split.targets if labels is None else labels,
            split.labels,
            np.arange(len(split)) if members is None else members,
            self.batch_size,
            *((trainer.global_rank, trainer.world_size) if trainer else (0, 1)),
        )

    def remixes(self, count: int) -> Remixes:
        labels, usual = self.splits["train"].labels, self.augmentation
        shares = repeats(labels) if self.balance else np.ones(len(labels))
        chances = np.concatenate([shares / shares.mean(), np.ones(len(self.unlabelled))])
        names = [image.digest for image in self.splits["train"].images + self.unlabelled.images]
        partners = self.selection.earlier.keys() & set(names)
        is_enough = 2 * len(partners) > len(names)
        return Remixes.draw(
            count, names, chances, self.seed, usual.flip, usual.rotate, partners if is_enough else None
        )
