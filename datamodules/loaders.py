"""Batches straight from the store: no workers, no per-image Python."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from pytorch_lightning import Trainer
from torch import Tensor

from fewdistill_core.answers import votes_of
from fewdistill_core.bags import repeats
from fewdistill_core.batches import Batch, on_device, to_images
from fewdistill_core.images.augment import DRAWS_PER_IMAGE, Augmentation, centre_of, with_larger_crops
from fewdistill_core.images.remix import Remixes, images_at
from fewdistill_core.seeding import generator

_SHARE_OF_GPU_MEMORY = 0.2
_LEAST_LABELLED_SHARE = 0.25  # of a batch: the meta-networks learn from labels alone


@dataclass(frozen=True)
class Feed:
    """Which training images a stage's batches hold, and in which views."""

    stream: str = "student"  # seeds the order and the augmentation
    bag: np.ndarray | None = None
    labels: np.ndarray | None = None  # (images, tasks), in place of the split's own
    views: int = 0  # epochs cycle through this many fixed views of each image; 0 makes every view new
    unlabelled: bool = False  # mix the unlabelled images in
    remixes: int = 0  # and so many remixes with them
    starts_plain: bool = False  # the first view is the image as it is
    imageless_views: int = 0  # so many are stored for every network, and their batches need no images


class Pixels:
    """The store's rows as images on a device. They move there once if they fit."""

    def __init__(self, store: np.ndarray, device: torch.device) -> None:
        self.store, self.device = store, device
        fits = (
            device.type == "cuda" and store.nbytes < _SHARE_OF_GPU_MEMORY * torch.cuda.mem_get_info(device)[0]
        )
        self.resident = torch.tensor(store, device=device) if fits else None

    def images(self, rows: np.ndarray) -> Tensor:
        return to_images(
            self.tensor(self.store[rows]) if self.resident is None else self.resident[self.tensor(rows)]
        )

    def tensor(self, array: np.ndarray) -> Tensor:
        return on_device(array, self.device)


@dataclass
class Members:
    """Some of a split's images, with the labels that a stage needs."""

    pixels: Pixels
    rows: np.ndarray  # of the whole split, in the store
    labels: np.ndarray  # of the whole split, as a stage takes them
    classes: np.ndarray  # of the whole split, by which batches are balanced
    members: np.ndarray  # positions in the split; a bag repeats some
    batch_size: int
    rank: int = 0
    ranks: int = 1
    unlabelled: int = 0  # how many of the members, counted from the end
    remixes: Remixes | None = None  # of `rows`; they count as unlabelled, and their positions follow

    def extended(self, rows: np.ndarray, remixes: Remixes, unknown: float) -> "Members":
        """With unlabelled images after the split's, and remixes after those."""
        added = len(rows) + len(remixes)
        return replace(
            self,
            rows=np.concatenate([self.rows, rows]),
            labels=np.concatenate(
                [self.labels, np.full((added, *self.labels.shape[1:]), unknown, self.labels.dtype)]
            ),
            members=np.concatenate([self.members, len(self.rows) + np.arange(added)]),
            unlabelled=added,
            remixes=remixes,
        )

    def batch(self, indices: np.ndarray) -> Batch:
        images = images_at(indices, len(self.rows), self._originals, self.remixes)
        return Batch(images, self.pixels.tensor(self.labels[indices]), indices)

    def without_images(self, indices: np.ndarray) -> Batch:
        labels = self.pixels.tensor(self.labels[indices])
        return Batch(labels.new_empty(len(indices), 0), labels, indices)

    def _originals(self, indices: np.ndarray) -> Tensor:
        return self.pixels.images(self.rows[indices])


@dataclass
class EvaluationBatches:
    """Every image exactly once. Ranks share out each batch, so all see the same number of batches."""

    examples: Members
    centre_crop: float
    copies: np.ndarray  # of the whole split

    def __len__(self) -> int:
        return math.ceil(len(self.examples.members) / (self.examples.batch_size * self.examples.ranks))

    def __iter__(self) -> Iterator[Batch]:
        examples = self.examples
        size = examples.batch_size * examples.ranks
        votes = np.zeros(len(self.copies), np.float32)
        votes[examples.members] = votes_of(torch.tensor(self.copies[examples.members]))
        for start in range(0, len(examples.members), size):
            batch = examples.batch(examples.members[start : start + size][examples.rank :: examples.ranks])
            yield batch._replace(
                images=centre_of(batch.images, self.centre_crop),
                votes=examples.pixels.tensor(votes[batch.indices]),
            )


@dataclass
class TrainingBatches:
    """The batch of step t is a function of the seed, the stream and t, so resuming needs no state.

    An epoch's last batch is filled from its first, so none is short. With unlabelled images, every batch has
    the same number of labelled ones, which are repeated within an epoch if need be.
    """

    examples: Members
    augmentation: Augmentation
    seed: int
    feed: Feed
    trainer: Callable[[], Trainer | None] = lambda: None  # whose progress says where an epoch starts
    balance: bool = False  # an epoch draws the labelled images so that classes are about equally common
    _tables: dict[str, tuple[int, np.ndarray]] = field(default_factory=dict)
    _epochs: Iterator[int] = field(default_factory=itertools.count)

    @property
    def batch_size(self) -> int:
        per_rank = math.ceil(len(self.examples.members) / self.examples.ranks)
        return max(2, min(self.examples.batch_size, per_rank))  # BatchNorm needs two

    def __len__(self) -> int:
        return max(math.ceil(len(slots) / (quota * self.examples.ranks)) for slots, quota in self._quotas())

    def __iter__(self) -> Iterator[Batch]:
        if not (trainer := self.trainer()):
            first = next(self._epochs) * len(self)
        elif trainer.overfit_batches:  # type: ignore[attr-defined]
            first = 0
        else:
            first = trainer.global_step * trainer.accumulate_grad_batches
        yield from map(self.at, range(first, first + len(self)))

    def at(self, step: int) -> Batch:
        examples = self.examples
        epoch, position = divmod(step, len(self))
        slots = self._table("order", epoch, self._order)[position * examples.ranks + examples.rank]
        view = epoch % self.feed.views if self.feed.views else epoch
        if self._repeats is not None and not self.feed.views:  # or an epoch would show one view many times
            draws = generator(self.seed, self.feed.stream, "step", step, examples.rank).random
            return self._augmented(slots, draws((len(slots), DRAWS_PER_IMAGE), np.float32))
        return self.view(slots, view)

    def images_of_view(self, view: int) -> Iterator[Tensor]:
        """One view of every member, in order."""
        slots = np.arange(len(self.examples.members))
        for start in range(0, len(slots), self.batch_size):
            yield self.view(slots[start : start + self.batch_size], view).images

    def _quotas(self) -> list[tuple[range, int]]:
        """The labelled members and the unlabelled, each with how many of them a batch takes."""
        members, size = len(self.examples.members), self.batch_size
        labelled = members - self.examples.unlabelled
        if labelled == members:
            return [(range(members), size)]
        quota = min(size - 1, math.ceil(size * max(_LEAST_LABELLED_SHARE, labelled / members)))
        return [(range(labelled), quota), (range(labelled, members), size - quota)]

    def _order(self, random: np.random.Generator) -> np.ndarray:
        """An epoch's batches, a row each."""
        batches = len(self) * self.examples.ranks
        parts = []
        for slots, quota in self._quotas():
            pool = np.arange(slots.start, slots.stop)
            if self._repeats is not None and not slots.start:
                pool = pool.repeat(self._repeats)
            parts.append(np.resize(random.permutation(pool), (batches, quota)))
        return np.concatenate(parts, 1)

    @cached_property
    def _repeats(self) -> np.ndarray | None:
        """Of the labelled members; None where the classes are even as they are."""
        examples = self.examples
        labelled = examples.members[: len(examples.members) - examples.unlabelled]
        times = repeats(examples.classes[labelled])
        return times if self.balance and times.max() > 1 else None

    def view(self, slots: np.ndarray, view: int = 0) -> Batch:
        if view < self.feed.imageless_views:
            return self.examples.without_images(self.examples.members[slots])._replace(view=view)
        if self.feed.starts_plain and not view:
            return self.examples.batch(self.examples.members[slots])._replace(
                view=0 if self.feed.views else None
            )
        shape = (len(self.examples.members), DRAWS_PER_IMAGE)
        draws = self._table("view", view, lambda random: random.random(shape, np.float32))[slots]
        return self._augmented(slots, draws)._replace(view=view if self.feed.views else None)

    def _augmented(self, slots: np.ndarray, draws: np.ndarray) -> Batch:
        batch = self.examples.batch(self.examples.members[slots])
        # A remix is a crop already, and its targets hold for the whole of it.
        is_remix = batch.indices >= len(self.examples.rows)
        draws[is_remix] = with_larger_crops(draws[is_remix])
        return batch._replace(images=self.augmentation(batch.images, self.examples.pixels.tensor(draws)))

    def _table(self, name: str, number: int, draw: Callable[[np.random.Generator], np.ndarray]) -> np.ndarray:
        if name not in self._tables or self._tables[name][0] != number:
            self._tables[name] = (number, draw(generator(self.seed, self.feed.stream, name, number)))
        return self._tables[name][1]
