"""What every DataModule shares: subsampling, splits, bags and batches."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from torch import Tensor

from datamodules.entries import Entry
from datamodules.loaders import EvaluationBatches, Examples, Pixels, TrainingBatches
from datamodules.selection import Selection, candidates, choose_classes
from datamodules.splits import Split, make_splits
from datamodules.store import ImageStore
from datamodules.unlabelled import UNLABELLED, list_unlabelled, unlabelled_split, without_its_class
from fewdistill_core.augment import Augmentation
from fewdistill_core.bags import draw_bag, out_of_bag
from fewdistill_core.batches import to_images
from fewdistill_core.errors import bullets, require, require_at_least
from fewdistill_core.files import digest_of
from fewdistill_core.images import MAX_IMAGE_SIZE
from fewdistill_core.remix import Remixes
from fewdistill_core.seeding import generator

_STORE_VERSION = 2
_SAMPLE_IMAGES = 256
_KEPT_DECODED_BYTES = 2**29


@dataclass
class Feed:
    """What one stage takes from the training split."""

    stream: str = "student"  # seeds the order and the augmentation
    bag: np.ndarray | None = None
    labels: np.ndarray | None = None  # (images, tasks), in place of the split's own
    views: int = 0
    unlabelled: bool = False  # mix the unlabelled images in
    remixes: int = 0  # and so many remixes with them


class ImageDataModule(LightningDataModule):
    """Labelled images. A subclass says which there are, in `list_images`."""

    def __init__(
        self,
        source: str | None = None,
        unlabelled: str | None = None,
        per_class: int | None = None,
        classes: int | None = None,
        image_size: int = 64,
        batch_size: int = 32,
        val_share: float = 0.0,
        test_share: float = 0.2,
        min_crop: float = 0.5,
        centre_crop: float = 1.0,
        flip: bool = True,
        rotate: bool = False,
        colour_jitter: float = 0.1,
        bit_depth: int | None = None,
        skip_unreadable: bool = False,
        seed: int = 0,
    ) -> None:
        """
        Args:
            source: A folder, a CSV manifest, or one of the names cub200, cifar10 and digits.
            unlabelled: A folder tree of further images, for the merger and the distiller.
            per_class: Use this many labelled images per class, drawn by the seed.
            classes: Use the first so many classes, by name.
            image_size: The side, in pixels, that each image's central square is shrunk to.
            batch_size: Images per step and device.
            val_share: Without a validation split, the share of the labelled images kept for validation.
            test_share: Without a test split, the share of each class held out for testing.
            min_crop: The smallest share of an image's area that a random crop keeps; 1 turns crops off.
            centre_crop: The share of each side that evaluation and prediction look at.
            flip: Mirror images left to right at random.
            rotate: Turn images by right angles at random, for pictures with no way up.
            colour_jitter: The largest relative change of brightness, contrast and saturation.
            bit_depth: The bits that 16-bit greyscale files really use. Unset, each is read as 8, 12 or 16.
            skip_unreadable: Leave out images that cannot be read, instead of stopping.
            seed: Fixes subsampling, splits, bags and augmentation.
        """
        super().__init__()
        require_at_least(1, "data", per_class=per_class)
        require_at_least(2, "data", classes=classes, batch_size=batch_size)
        require(
            8 <= image_size <= MAX_IMAGE_SIZE,
            f"data.image_size is {image_size}; it must be from 8 to {MAX_IMAGE_SIZE}.",
        )
        for name, share in {
            "val_share": val_share,
            "test_share": test_share,
            "colour_jitter": colour_jitter,
        }.items():
            require(0 <= share < 1, f"data.{name} is {share}; it must be from 0 to below 1.")
        require(0 < min_crop <= 1, f"data.min_crop is {min_crop}; it must be above 0 and at most 1.")
        require(0.5 <= centre_crop <= 1, f"data.centre_crop is {centre_crop}; it must be from 0.5 to 1.")
        require(
            bit_depth is None or 8 <= bit_depth <= 16,
            f"data.bit_depth is {bit_depth}; it must be from 8 to 16.",
        )
        require(unlabelled != "", "--unlabelled is empty. Give a folder of images.")
        self.source = source
        self.unlabelled_folder = Path(unlabelled).expanduser() if unlabelled else None
        self.selection = Selection(seed, classes, per_class, val_share, test_share)
        self.augmentation = Augmentation(min_crop, flip, colour_jitter, rotate)
        self.centre_crop = centre_crop
        self.image_size, self.batch_size, self.seed = image_size, batch_size, seed
        self.bit_depth, self.skip_unreadable = bit_depth, skip_unreadable
        self.feed = Feed()
        self.notes: list[str] = []  # what the user should know about the data
        self.splits: dict[str, Split] = {}
        self._pixels: Pixels | None = None

    def list_images(self) -> list[Entry]:
        raise NotImplementedError

    def setup(self, stage: str | None = None) -> None:
        self.load()

    def load(self, caches: Sequence[Path] = ()) -> None:
        """List, decode and split the images, taking them from one of `caches` where `keep` left them."""
        if self.splits:
            return
        labelled, unlabelled = self.list_images(), []
        if self.unlabelled_folder:
            unlabelled = list_unlabelled(self.unlabelled_folder, self.notes)
            labelled = without_its_class(labelled, self.unlabelled_folder)
        self.class_names, labelled = choose_classes(labelled, self.selection.classes, self.notes)
        self._entries = labelled + unlabelled
        listing = [(entry.name, entry.label, entry.split, entry.stamp()) for entry in self._entries]
        self._store_name = "images-" + digest_of(
            _STORE_VERSION, listing, asdict(self.selection), self.image_size, self.bit_depth
        )
        found = (ImageStore.load(cache / self._store_name, self._entries, self.image_size) for cache in caches)
        kept = next(filter(None, found), None)
        self._is_kept = kept is not None
        self.store = kept or ImageStore.decode(
            candidates(self._entries, self.selection), self.image_size, self.bit_depth
        )
        self._check_store()
        self._split()

    def _split(self) -> None:
        labelled = [image for image in self.store.images if image.entry.split != UNLABELLED]
        others = [image for image in self.store.images if image.entry.split == UNLABELLED]
        self.splits = make_splits(labelled, self.class_names, self.selection, self.notes)
        self.unlabelled = unlabelled_split(others, self.splits, self.notes)
        digests = [image.digest for image in self.unlabelled.images]
        self.unlabelled_fingerprint = digest_of(digests) if digests else None
        self.fingerprint = digest_of(
            {
                name: [(image.digest, image.entry.label) for image in split.images]
                for name, split in self.splits.items()
            }
        )

    def keep(self, cache: Path) -> None:
        """Save the decoded images for later stages."""
        if not self._is_kept:
            self.store.save(cache / self._store_name, self._entries)
            self._is_kept = True

    def use_bag(self, bag: int, size: float = 1.0, weights: np.ndarray | None = None) -> None:
        """Train on one bootstrap bag, and validate on the images that it leaves out."""
        self.load()
        self.feed = Feed(f"teacher {bag}", draw_bag(self.splits["train"].labels, self.seed, bag, size, weights))

    def sample(self) -> Tensor:
        """Some training images as they are, for measuring the statistics of feature maps."""
        self.load()
        rows = generator(self.seed, "sample").permutation(self.splits["train"].rows)[:_SAMPLE_IMAGES]
        return Pixels(self.store.pixels, torch.device("cpu")).images(rows)

    def whole_images(self, size: int, unlabelled: bool) -> Iterator[Tensor]:
        """Batches of the training images and, with `unlabelled`, of the unlabelled and the feed's remixes.

        They are read afresh, so that `size` shows more detail.
        """
        stored = self.splits["train"].images + (self.unlabelled.images if unlabelled else [])

        @lru_cache(_KEPT_DECODED_BYTES // (3 * size**2))  # remixes return to the same files
        def decoded(position: int) -> np.ndarray:
            return stored[position].entry.decode(size, self.bit_depth).pixels

        def originals(positions: np.ndarray) -> Tensor:
            return to_images(torch.tensor(np.stack([decoded(position) for position in positions.tolist()])))

        def in_batches(count: int) -> Iterator[np.ndarray]:
            return (np.arange(count)[at : at + self.batch_size] for at in range(0, count, self.batch_size))

        yield from map(originals, in_batches(len(stored)))
        if unlabelled:
            remixes = self._remixes()
            yield from (remixes.images(numbers, originals) for numbers in in_batches(len(remixes)))

    def train_dataloader(self) -> TrainingBatches:
        trainer, counter = self.trainer, itertools.count()
        examples = self._examples("train", self.feed.bag, self.feed.labels)
        if self.feed.unlabelled:
            examples = examples.extended(self.unlabelled.rows, self._remixes())
        next_step = (lambda: trainer.global_step) if trainer else counter.__next__
        return TrainingBatches(
            examples, self.augmentation, self.seed, self.feed.stream, self.feed.views, next_step
        )

    def val_dataloader(self) -> EvaluationBatches:
        if self.feed.bag is None:
            return self.evaluation_batches("val")
        unseen = out_of_bag(self.feed.bag, len(self.splits["train"]))
        return EvaluationBatches(self._examples("train", unseen), self.centre_crop)

    def test_dataloader(self) -> EvaluationBatches:
        return self.evaluation_batches("test")

    def evaluation_batches(self, split: str) -> EvaluationBatches:
        return EvaluationBatches(self._examples(split), self.centre_crop)

    def _examples(
        self, name: str, members: np.ndarray | None = None, labels: np.ndarray | None = None
    ) -> Examples:
        self.load()
        split, trainer = self.splits[name], self.trainer
        device = trainer.strategy.root_device if trainer else torch.device("cpu")
        if self._pixels is None or self._pixels.device != device:
            self._pixels = Pixels(self.store.pixels, device)
        return Examples(
            self._pixels,
            split.rows,
            split.labels if labels is None else labels,
            np.arange(len(split)) if members is None else members,
            self.batch_size,
            *((trainer.global_rank, trainer.world_size) if trainer else (0, 1)),
        )

    def _remixes(self) -> Remixes:
        originals, usual = len(self.splits["train"]) + len(self.unlabelled), self.augmentation
        return Remixes.draw(self.feed.remixes, originals, self.seed, usual.flip, usual.rotate)

    def _check_store(self) -> None:
        if unreadable := self.store.unreadable:
            problem = (
                f"{len(unreadable)} image{'s' * (len(unreadable) > 1)} cannot be read:{bullets(unreadable)}"
            )
            require(self.skip_unreadable, f"{problem}\nMend or remove them, or pass --skip_unreadable.")
            self.notes.append(f"{problem}\nThey are left out.")
        by_depth = defaultdict(list)
        for image in self.store.images:
            if image.bit_depth:
                by_depth[image.bit_depth].append(image.entry.name)
        if len(by_depth) > 1:
            lines = (
                f"{depth} bits: {len(names)}, such as {names[0]}" for depth, names in sorted(by_depth.items())
            )
            self.notes.append(
                "The deep greyscale files seem to use different ranges, and each is scaled by its own:"
                f"{bullets(lines)}\nIf they share one, and some are merely dark, set --data.bit_depth."
            )
        elif by_depth:
            (self.bit_depth,) = by_depth  # so that prediction does not brighten a dark frame
