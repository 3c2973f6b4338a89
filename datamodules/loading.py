"""From the data's settings to its splits: listing, decoding and arranging the images."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

from pytorch_lightning import LightningDataModule

from datamodules.arrangement import Arrangement
from datamodules.corrections import Corrections
from datamodules.decoded import Decoded
from datamodules.entries import SPLITS, UNLABELLED, Entry, clean_label
from datamodules.listing import corrected_entries, only_class, wanted_entries
from datamodules.manifests.groups import grouped, note_shared_prefixes, with_sites
from datamodules.manifests.reading import Reading
from datamodules.selection import Selection, following, with_earlier_copies
from datamodules.several_labels import with_label_sets
from datamodules.splits import Split
from datamodules.store import ImageStore
from fewdistill_core.compat.rules import RULES
from fewdistill_core.errors import bullets, require, require_at_least
from fewdistill_core.files import digest_of
from fewdistill_core.images.augment import Augmentation
from fewdistill_core.images.deep import ValueRange
from fewdistill_core.images.reading import MAX_IMAGE_SIZE, Framing, Reader
from fewdistill_core.images.sizes import Size, sides
from fewdistill_core.tasks import INSPECTION, SEVERAL_LABELS, task_named


class LabelledImages(LightningDataModule):
    """The part of `ImageDataModule` that takes its settings and loads the splits."""

    def __init__(
        self,
        source: str | None = None,
        unlabelled: str | None = None,
        per_class: int | None = None,
        classes: int | None = None,
        image_size: Size = 64,
        batch_size: int = 32,
        val_share: float = 0.0,
        test_share: float = 0.2,
        min_crop: float = 1.0,
        centre_crop: float = 1.0,
        flip: bool = False,
        rotate: bool = False,
        colour_jitter: float = 0.1,
        bit_depth: int | None = None,
        skip_unreadable: bool = False,
        seed: int = 0,
        framing: Framing = "whole",
        warp: float = 0.3,
        balance: bool = True,
        near_copies: bool = True,
        train_on_all: bool = False,
        rules_version: Literal[1, 2, 3, 4] = 4,
        labels: list[str] | None = None,
        from_run: str | None = None,
        group_column: str | int | None = "auto",
        label_column: str | int | None = None,
        task: str = "one_label",
        good: str | int | None = None,
        multi_label: bool | None = None,
        path_column: str | int | None = None,
        ignore_columns: list[str] | str | None = None,
        separator: str | None = None,
        unannotated: str | int | None = None,
        read_as: dict[Any, Any] | None = None,
    ) -> None:
        """
        Args:
            source: A folder, a CSV manifest, or one of the names cub200, cifar10 and digits.
            unlabelled: A folder tree of further images, for the merger and the distiller.
            per_class: Use this many labelled images per class, drawn by the seed.
            classes: Use the first so many classes, by name.
            image_size: The side, in pixels, of the square that each image is shrunk to; or [height, width].
            batch_size: Images per step and device.
            val_share: Without a validation split, the share of the labelled images kept for validation.
            test_share: Without a test split, the share of each class held out for testing.
            min_crop: The smallest share of an image's area that a random crop keeps; 1 turns crops off.
            centre_crop: The share of each side that evaluation and prediction look at.
            flip: Mirror images left to right at random. A pretrained run sets it where that changes no label.
            rotate: Turn images by right angles at random, for pictures with no way up.
            colour_jitter: The largest relative change of brightness, contrast and saturation.
            bit_depth: Scale deep images as if they had so many bits. Unset, the training images give the range.
            skip_unreadable: Leave out images that cannot be read, instead of stopping.
            seed: Fixes subsampling, splits, bags and augmentation.
            framing: whole stretches each picture to that size, centre cuts out its middle, padded adds black.
            warp: How much training may enlarge or shrink parts of a picture. Its edges stay, so nothing is cut.
            balance: Repeat the images of small classes, so that training shows each class about as often.
            near_copies: Find altered copies of one picture, and treat them as exact copies.
            train_on_all: Train on the validation and test splits too. Only cross-validation can then score it.
            rules_version: The format version whose rules list and split the images. A stored run keeps its own.
            labels: CSV files of `path,label` that add and correct labels. Later ones win.
            from_run: An earlier run, whose held-out images stay held out and whose embeddings are reused.
            group_column: The manifest's column of what must not be split; auto finds one such as patient_id.
            label_column: The label file's column of classes; folder or subfolder takes those folders instead.
            task: What a label means: one_label, or the import path of a subclass of Task.
            good: The class of good parts. It makes the task inspection, and the other classes kinds of defect.
            multi_label: An image may have several labels. Unset, a manifest's columns of 0 and 1 may say so.
            path_column: The label file's column of images.
            ignore_columns: Its columns that do not matter, joined by commas.
            separator: The mark between several labels in one cell, or space, or none.
            unannotated: The label of images that an export does not annotate: a class, (none) or (unlabelled).
            read_as: What words in a label file stand for, as in '{blank: absent, holdout: test, kitten: cat}'.
        """
        super().__init__()
        require_at_least(1, "data", per_class=per_class)
        require_at_least(2, "data", classes=classes, batch_size=batch_size)
        require(
            (isinstance(image_size, int) or len(image_size) == 2)
            and all(8 <= side <= MAX_IMAGE_SIZE for side in sides(image_size)),
            f"data.image_size is {image_size}; it must be from 8 to {MAX_IMAGE_SIZE}.",
        )
        require(len(set(sides(image_size))) == 1 or not rotate, "data.rotate needs a square data.image_size.")
        fractions = {"val_share": val_share, "test_share": test_share, "colour_jitter": colour_jitter}
        for name, share in fractions.items():
            require(0 <= share < 1, f"data.{name} is {share}; it must be from 0 to below 1.")
        require(0 <= warp < 0.5, f"data.warp is {warp}; it must be from 0 to below 0.5.")
        require(0 < min_crop <= 1, f"data.min_crop is {min_crop}; it must be above 0 and at most 1.")
        require(0.5 <= centre_crop <= 1, f"data.centre_crop is {centre_crop}; it must be from 0.5 to 1.")
        require(
            bit_depth is None or 8 <= bit_depth <= 16,
            f"data.bit_depth is {bit_depth}; it must be from 8 to 16.",
        )
        require(unlabelled != "", "--unlabelled is empty. Give a folder of images.")
        self.source, self.from_run, rules = source, from_run, RULES[rules_version]
        self.unlabelled_folder = Path(unlabelled).expanduser() if unlabelled else None
        self.good = None if good is None else clean_label(str(good))
        self.multi_label = multi_label if rules.reads_exports else bool(multi_label)
        self.reading = Reading(
            _text(label_column),
            _text(path_column),
            _text(group_column),
            [ignore_columns] if isinstance(ignore_columns, str) else ignore_columns or [],
            separator,
            _text(unannotated),
            {str(word): str(meaning) for word, meaning in (read_as or {}).items()},
            self.multi_label,
            rules.accounts_for_all,
        )
        in_label_files = replace(self.reading, label_column=None, path_column=None)
        self.corrections = Corrections(labels or [], from_run, rules.follows_images, in_label_files)
        require(not (self.good and multi_label), "--good and --multi_label are two tasks. Give one of them.")
        require(
            min_crop == 1 or not multi_label,
            "--multi_label needs the default recipe, with data.min_crop at 1, as a crop could lose a label.",
        )
        task = INSPECTION if self.good else SEVERAL_LABELS if multi_label else task
        shares = (0.0, 0.0) if train_on_all else (val_share, test_share)
        self.selection = Selection(
            seed, classes, per_class, *shares, near_copies and rules.knows_kin, rules, task, self.good
        )
        self.augmentation = Augmentation(min_crop, flip, colour_jitter, rotate, warp)
        stated = ValueRange(0, 2**bit_depth - 1) if bit_depth else None
        self.reader = Reader(framing, stated, not rules.knows_kin, bit_depth, not rules.accounts_for_all)
        self.centre_crop, self.task = centre_crop, task_named(task, self.good)
        self.image_size, self.batch_size, self.seed = image_size, batch_size, seed
        self.balance, self.train_on_all, self.skip_unreadable = balance, train_on_all, skip_unreadable
        self.notes: list[str] = []  # what the user should know about the data
        self.unread: list[str] = []  # what the listing passed over that could hold labels or images
        self.splits: dict[str, Split] = {}
        self._decoded: Decoded
        self.store: ImageStore

    def list_images(self) -> list[Entry]:
        """Return every image with its label and split, without decoding any."""
        raise NotImplementedError

    def in_order(self, classes: list[str]) -> list[str]:
        """Return those classes, which come sorted by name, in the order of a network's outputs."""
        return classes

    def listed(self) -> list[Entry]:
        """`list_images`, in their groups and at their sites."""
        entries = with_label_sets(self.list_images(), self.notes) if self.multi_label else self.list_images()
        if not self.selection.rules.finds_groups:
            return entries
        entries = with_sites(grouped(entries, self.reading, self.notes), self.reading)
        if self.reading.group_column and not any(entry.group for entry in entries):
            note_shared_prefixes(entries, self.notes)
        return entries

    def finds_label_sets(self) -> bool:
        """Whether the files say by themselves that images have several labels, where the user has not."""
        if self.multi_label is not None:
            return False
        return any(e.checked_for for e in self._listed) or bool(
            self._corrected and self.corrections.has_label_sets
        )

    def implied_task(self) -> dict[str, Any]:
        """The `multi_label` or the `good` that the labels call for, where no task was given."""
        if self.finds_label_sets():
            return {"multi_label": True}
        is_open = self.task.has_classes and not self.good
        name = only_class(self._corrected, self.unread, self.reading) if is_open else None
        return {"good": name} if name else {}

    @property
    def has_test_split(self) -> bool:
        """Whether the data names its own test images."""
        return any(entry.split == "test" for entry in self._listed)

    @cached_property
    def _listed(self) -> list[Entry]:
        return self.listed()

    @cached_property
    def _corrected(self) -> list[Entry]:
        return corrected_entries(
            self._listed, self.unlabelled_folder, self.corrections, self.selection, self.notes
        )

    def setup(self, stage: str | None = None) -> None:
        self.load()

    def load(
        self,
        caches: Sequence[Path] = (),
        further_sizes: Sequence[Size] = (),
        like: "LabelledImages | None" = None,
    ) -> None:
        """List, decode and split the images, unless `like` has them or `keep` left them in `caches`."""
        if self.splits:
            return
        require(
            not self.finds_label_sets(),
            f"Images of {self.source} have several labels. Pass --multi_label, which needs the default recipe.",
        )
        if self.from_run:
            self.selection = following(self.selection, self.from_run, self._listed, not self.train_on_all)
        classes, entries = wanted_entries(self._corrected, self.selection, self.train_on_all, self.notes)
        self.class_names = self.in_order(classes)
        sizes, earlier = [*map(sides, [self.image_size, *further_sizes])], like._decoded if like else None
        self._decoded = decoded = Decoded.of(entries, self.selection, self.reader, sizes, caches, earlier)
        self.store = decoded.store
        self._check_store()
        decoded.arrangement = arrangement = decoded.arrangement or self._arranged()
        self.notes += arrangement.notes
        self.copies = [[self.store.images[row].entry for row in rows] for rows in arrangement.copies]
        self.reader = arrangement.reader(self.reader)
        trained = [entry.written for entry in entries if entry.split == "train"]
        self.outputs = self.task.outputs(self.class_names, trained)
        split = partial(
            arrangement.split, store=self.store, classes=self.class_names, outputs=self.outputs, task=self.task
        )
        self.splits, self.unlabelled = {name: split(name) for name in SPLITS}, split(UNLABELLED)
        self.notes.append(self.splits["train"].counts_in_words(self.outputs))
        digests = [image.digest for image in self.unlabelled.images]
        self.unlabelled_fingerprint = digest_of(digests) if digests else None
        self.fingerprint = digest_of(
            {
                name: [(image.digest, image.entry.written) for image in split.images]
                for name, split in self.splits.items()
            },
            *filter(None, [[image.entry.group for image in self.splits["train"].images if image.entry.group]]),
        )

    @property
    def look(self) -> str:
        """A hash of how the images are read and drawn, which their fingerprint leaves out."""
        return digest_of(asdict(self.reader), self.image_size, self.balance)

    def keep(self, cache: Path) -> None:
        """Save the decoded images for later stages."""
        self._decoded.keep(cache)

    def _arranged(self) -> Arrangement:
        selection = self.selection
        if self.from_run and selection.earlier:
            labelled = [image for image in self.store.images if image.entry.label]
            selection = with_earlier_copies(selection, self.from_run, self.store.pictures(labelled))
        return Arrangement.of(self.store, self.class_names, selection, self.reader)

    def _check_store(self) -> None:
        if causes := [cause for _, cause in self.store.unreadable]:
            problem = f"{len(causes)} image{'s' if len(causes) > 1 else ''} cannot be read:{bullets(causes)}"
            require(self.skip_unreadable, f"{problem}\nMend or remove them, or pass --skip_unreadable.")
            self.notes.append(f"{problem}\nThey are left out.")


def _text(value: str | int | None) -> str | None:
    return None if value is None else str(value)
