"""One split of the images, with its labels, groups and copies."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from datamodules import kinship
from datamodules.store import ImageStore, Stored
from fewdistill_core.answers import Answers
from fewdistill_core.fitting.examples import Examples
from fewdistill_core.fitting.folds import can_be_answered
from fewdistill_core.label_sets import NONE
from fewdistill_core.seen_images import SeenImages, Sketched
from fewdistill_core.tasks import ONE_LABEL, Task

_LISTED = 20  # of the commonest labels, and of the rarest


@dataclass(frozen=True)
class Split:
    """The training, validation or test images, with their labels and groups."""

    images: list[Stored]
    rows: np.ndarray  # in the store
    labels: np.ndarray  # the numbers of their classes
    groups: np.ndarray  # images with one number are held out together
    copies: np.ndarray  # images with one number are copies under one label, and share one vote
    targets: np.ndarray
    task: Task = ONE_LABEL

    @classmethod
    def of(
        cls, images: list[Stored], outputs: Sequence[str], copies: np.ndarray, task: Task = ONE_LABEL
    ) -> "Split":
        """Of all those images, given their sets of copies under any label."""
        written, rows = [image.entry.label for image in images], np.array([image.row for image in images])
        targets = task.targets(written, outputs)
        labels = (
            targets
            if task.has_classes
            else np.unique(task.classes_of(written, written), return_inverse=True)[1]
        )
        return cls(
            images,
            rows,
            labels,
            kinship.groups(images, copies),
            copies * (labels.max() + 1) + labels,
            targets,
            task,
        )

    def __len__(self) -> int:
        return len(self.images)

    @cached_property
    def counted(self) -> np.ndarray:
        """Positions of one image of each set of copies."""
        return np.sort(np.unique(self.copies, return_index=True)[1])

    def among(self, positions: np.ndarray) -> "Split":
        arrays = (self.rows, self.labels, self.groups, self.copies, self.targets)
        rows, labels, groups, copies, targets = (array[positions] for array in arrays)
        return Split([self.images[at] for at in positions], rows, labels, groups, copies, targets, self.task)

    def counts_in_words(self, outputs: Sequence[str]) -> str:
        """How many of the training images have each label, the commonest first."""
        if (members := self.task.memberships(torch.tensor(self.targets), len(outputs))) is None:
            return f"There are {len(self):,} training images."
        counts = Counter(dict(zip(outputs, (members == 1).sum(0).tolist(), strict=True)))
        counts[NONE] = int((members != 1).all(1).sum())
        listed = [f"{name} {count:,}" for name, count in counts.most_common() if count]
        if len(listed) > 2 * _LISTED:
            listed[_LISTED:-_LISTED] = [f"{len(listed) - 2 * _LISTED} more"]
        return f"Training images by label: {', '.join(listed)}."

    def renumbered(self) -> "Split":
        """With only the classes that it has."""
        labels = np.unique(self.labels, return_inverse=True)[1]
        return replace(self, labels=labels, targets=labels) if self.task.has_classes else self

    def examples(self, classes: int = 0) -> Examples:
        outputs = max(classes, self.labels.max() + 1) if self.task.has_classes else self.targets.shape[1]
        groups = self.groups if len(np.unique(self.groups)) > 1 else self.copies  # one cannot be held out
        return Examples.labelled(int(outputs), *map(torch.tensor, (self.targets, self.labels, groups)))

    def answers(self, logits: Tensor) -> Answers:
        labels, copies, groups, targets = map(
            torch.tensor, (self.labels, self.copies, self.groups, self.targets)
        )
        return Answers(logits, labels, copies, groups, self.task.hits(logits, targets), targets)

    @property
    def can_score(self) -> Tensor:
        """Which images may give a model its reported figures."""
        return torch.tensor([image.entry.can_score for image in self.images], dtype=torch.bool)

    @property
    def is_guess(self) -> Tensor:
        return torch.tensor([image.entry.is_guess for image in self.images], dtype=torch.bool)

    def held_out_answers(self, logits: Tensor) -> Answers:
        """Of the images that a person labelled, and whose class did not leave with their group."""
        answers = self.answers(logits)
        is_answered = can_be_answered(answers.labels, answers.groups)
        if not self.task.has_classes and is_answered.any():  # a lone image's other outputs still count
            is_answered[:] = True
        return answers[is_answered & ~self.is_guess]

    def first_of_each(self, classes: Iterable[int], count: int) -> np.ndarray:
        """Positions of up to `count` images of each of those classes, no two of them copies."""
        labels = self.labels[self.counted]
        return np.concatenate([self.counted[labels == label][:count] for label in classes])


def seen_images(store: ImageStore, splits: Mapping[str, Split]) -> SeenImages:
    images = [image for split in splits.values() for image in split.images]
    copies = np.concatenate([split.copies for split in splits.values()])
    digests = {name: [image.digest for image in split.images] for name, split in splits.items()}
    classes = np.concatenate([split.labels for split in splits.values()])
    return SeenImages(digests, Sketched.of(store.pictures(images), copies, classes))
