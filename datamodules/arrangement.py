"""All that is worked out from the decoded images before training, in a form that the cache can keep."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from datamodules.entries import UNLABELLED
from datamodules.selection import Selection
from datamodules.splits import Split
from datamodules.splitting import choose_splits
from datamodules.store import ImageStore, Stored
from datamodules.unlabelled import choose_unlabelled
from fewdistill_core.batches import NO_LABEL
from fewdistill_core.errors import bullets, require
from fewdistill_core.images.deep import ValueRange, full_scale, shared_range
from fewdistill_core.images.reading import Reader
from fewdistill_core.tasks import Task

_FLAT = 2 / 255  # of the range


@dataclass(frozen=True)
class Arrangement:
    """The splits of some decoded images, and the scale of the deep ones."""

    members: dict[str, list[tuple[int, int, int]]]  # of each split and the unlabelled: row, group, copies
    value_range: Sequence[float] | None
    bit_depth: int | None
    notes: list[str]
    copies: Sequence[Sequence[int]] = ()  # the rows of each set of them

    @classmethod
    def of(
        cls, store: ImageStore, classes: Sequence[str], selection: Selection, reader: Reader
    ) -> "Arrangement":
        """It also brings the store's deep images to one scale."""
        notes: list[str] = []
        labelled = [image for image in store.images if image.entry.split != UNLABELLED]
        members, copies = choose_splits(store, labelled, classes, selection, notes)
        splits = {name: [store.images[row] for row, *_ in chosen] for name, chosen in members.items()}
        members[UNLABELLED] = [(row, row, row) for row in choose_unlabelled(store, splits, selection, notes)]
        if reader.by_file:
            return cls(members, None, _only_depth(store.images) or reader.bit_depth, notes, copies)
        deep = [image for image in store.images if image.extremes]
        value_range = on_one_scale(store, splits["train"], reader)
        if value_range and deep:
            notes.append(_note_on(deep, value_range))
        return cls(members, value_range, reader.bit_depth, notes, copies)

    def split(
        self, name: str, store: ImageStore, classes: Sequence[str], outputs: Sequence[str], task: Task
    ) -> Split:
        rows, groups, copies = np.array(self.members[name], np.int64).reshape(-1, 3).T
        images, numbers = [store.images[row] for row in rows], {label: n for n, label in enumerate(classes)}
        labels = np.array([numbers.get(image.entry.label, NO_LABEL) for image in images], np.int64)
        written = [image.entry.written for image in images if name != UNLABELLED]
        return Split(images, rows, labels, groups, copies, task.targets(written, outputs), task)

    def reader(self, given: Reader) -> Reader:
        """One that reads further images as these were read."""
        value_range = ValueRange(*self.value_range) if self.value_range else None
        return replace(given, value_range=value_range, bit_depth=self.bit_depth)


def on_one_scale(store: ImageStore, measured: Sequence[Stored], reader: Reader) -> ValueRange | None:
    """Read the store's deep images again, by the reader's range or else by that of `measured`."""
    value_range = reader.value_range or _range_of([image for image in measured if image.extremes])
    store.read_again(
        [image for image in store.images if image.extremes], replace(reader, value_range=value_range)
    )
    return value_range


def _range_of(images: Sequence[Stored]) -> ValueRange | None:
    extremes = [ValueRange(*image.extremes or ()) for image in images]
    if not extremes:
        return None
    value_range = shared_range(extremes)
    fractions = [
        image.entry.name
        for image, ends in zip(images, extremes, strict=True)
        if full_scale(ends).high == 1 and ends.high % 1
    ]
    require(
        not fractions or value_range.high < 100,
        f"The deep images' values reach {value_range.high:g}, but these run from 0 to 1 and would be black:"
        f"{bullets(fractions, 3)}\nSave all of them on one scale.",
    )
    return value_range


def _note_on(deep: Sequence[Stored], value_range: ValueRange) -> str:
    low, high = value_range
    note = f"Images of more than 8 bits are scaled so that {low:g} is black and {high:g} is white."
    flat = [
        image.entry.name
        for image in deep
        if np.ptp(np.clip(image.extremes or (), low, high)) < _FLAT * (high - low)
    ]
    return note + (f" These then show next to nothing:{bullets(flat, 3)}" if flat else "")


def _only_depth(images: Sequence[Stored]) -> int | None:
    depths = {image.bit_depth for image in images} - {None}
    return depths.pop() if len(depths) == 1 else None
