"""One labelling of a folder: what the page is shown, and the two threads that embed and refit behind it."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch

from datamodules.entries import GOOD_NAMES, UNLABELLED
from datamodules.manifests.columns import roles_of
from fewdistill.curating.images import entries_of_either_task
from fewdistill.labelling.advice import QUEUED, Advice, advise
from fewdistill.labelling.label_file import LabelFile
from fewdistill.labelling.labels import Labels
from fewdistill.labelling.order import in_turn
from fewdistill.labelling.pictures import listed, reader_for
from fewdistill.labelling.vectors import Vectors
from fewdistill.settings.flags import Flag, reading_in
from fewdistill_core.errors import FewdistillError, require, some
from fewdistill_core.features.embedding_cache import cache_beside
from fewdistill_core.files import claim, is_claimed
from fewdistill_core.label_sets import NONE, REMOVE
from fewdistill_core.system import for_shell
from fewdistill_core.tasks import ONE_LABEL, SEVERAL_LABELS, task_named

log = logging.getLogger("fewdistill")

_SHOWN, _RECENT, _KEYS = 24, 16, "1234567890"  # pictures in a grid, and in the strip
_GROWTH = 1.25  # of the embedded pictures, that is worth a new fit
_LOOK_EVERY = 0.02  # seconds, for labels that the model has not seen


class Session:
    """Answers the page's requests, while two threads embed the pictures and refit the model."""

    def __init__(
        self,
        images: Path | None,
        out: Path,
        data: str | None,
        multi_label: bool | None,
        flags: Sequence[Flag] = (),
    ) -> None:
        notes, file = list[str](), LabelFile(out)
        multi_label = _has_several_labels(file) if multi_label is None else multi_label
        labelled, is_several = (
            entries_of_either_task(data, notes, multi_label=multi_label, **reading_in(flags))
            if data
            else ([], bool(multi_label))
        )
        self.entries = listed(images, labelled, notes)
        for note in notes:
            log.warning(note)
        self.labels = Labels(self.entries, file, is_several)
        self.reader, self.vectors = reader_for(self.entries), Vectors(len(self.entries))
        self._flags = ["--data", data, "--labels", str(out)] if data else ["--data", str(out)]
        self._flags += [word for flag in flags for word in flag.as_typed()]
        if is_several or multi_label is not None:
            self._flags.append("--multi_label" if is_several else "--multi_label=false")
        if len(self.entries) > len(labelled):
            self._flags += ["--unlabelled", str(images)]
        self._trouble, self._news, self._fitted_to = "", 0, -1
        self._advice, self._history = Advice([]), dict[int, float]()
        self._has_more_vectors, self._stops = threading.Event(), threading.Event()

    @property
    def version(self) -> int:
        """It rises with whatever could change the page."""
        return self.labels.changes + self._news

    @property
    def command(self) -> str:
        """The one that trains a model; nothing until the file has a label."""
        if not any(label.name for label in self.labels.file.labels.values()):
            return ""
        skipping = ["--skip_unreadable"] if self.vectors.unreadable else []
        return for_shell(
            "fewdistill", "run", *self._flags, *skipping, "--out", f"runs/{self.labels.file.file.stem}"
        )

    def state(self, tab: str) -> dict[str, Any]:
        labels, advice, trouble = self.labels, self._advice, self._trouble
        try:
            labels.refresh()
        except FewdistillError as error:
            trouble = str(error)
        given, classes = labels.given.values(), labels.classes
        if not labels.is_several and (joined := [name for name in classes if ";" in name]):
            trouble = (
                trouble
                or f"Without --multi_label, {some(joined, 3)} is one class. Rename it, or mend the file."
            )
        counts = Counter((name, label.is_guess) for label in given for name in labels.names_in(label.name))
        keys = dict(zip(labels.keys, _KEYS, strict=False))
        recent = dict.fromkeys(
            action.shown for action in reversed(labels.actions[tab]) if action.shown is not None
        )
        waiting = len(self.entries) - int(self.vectors.is_embedded.sum()) - len(self.vectors.unreadable)
        return {
            "version": self.version,
            "renames": labels.renames,
            "trouble": trouble,
            "is_several": labels.is_several,
            "totals": [
                sum(own.is_guess == kind for own in given if own.name != REMOVE) for kind in (False, True)
            ],
            "file": str(labels.file.file),
            "command": self.command,
            "good": next((name for name in classes if name.casefold() in GOOD_NAMES), None),
            "pictures": len(self.entries),
            "waiting": waiting,
            "is_reading": not self._trouble and (waiting > 0 or self._fitted_to != labels.changes),
            "unreadable": list(self.vectors.unreadable.values())[:_SHOWN],
            "skipped": len(labels.skipped - labels.given.keys()),
            "classes": [
                {
                    "name": name,
                    "key": keys.get(name),
                    "labels": counts[name, False],
                    "guesses": counts[name, True],
                }
                for name in classes
            ],
            "queue": list(map(self.described, self._queue())),
            "recent": list(map(self.described, islice(recent, _RECENT))),
            "can_undo": bool(labels.actions[tab]),
            "accuracy": advice.accuracy
            and {"share": advice.accuracy, "images": advice.scored, "has_picked": advice.has_picked},
            "history": sorted(self._history.items()),
            "doubted": list(islice(self._doubted(), _SHOWN)),
        }

    def described(self, row: int) -> dict[str, Any]:
        guess, confidence = self._advice.guess(row) or (None, None)
        return {
            "id": row,
            "name": self.entries[row].name,
            "label": self.labels.name_of(row),
            "guess": guess if guess and self._are_classes(guess) else None,
            "confidence": confidence,
        }

    def sure_guesses(self, name: str) -> list[dict[str, Any]]:
        barred = self._closed() | self.labels.left_out | set(self.labels.sample)
        pictures = (self.described(row) for row in self._advice.surest(name) if row not in barred)
        return list(islice((picture for picture in pictures if picture["guess"]), _SHOWN))

    @contextmanager
    def working(self) -> Iterator[None]:
        """Each thread has a core, so that a refit does not wait for the networks."""
        threads = [threading.Thread(target=self._reporting, args=[work]) for work in (self._embed, self._refit)]
        torch.set_num_threads(max(1, (usual := torch.get_num_threads()) - 1))
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self._stops.set()
            for thread in threads:
                thread.join()
            torch.set_num_threads(usual)

    def _closed(self) -> set[int]:
        return self.labels.given.keys() | self.labels.skipped | self.vectors.unreadable.keys()

    def _queue(self) -> list[int]:
        """Until the model picks, the sample is offered."""
        closed, sample = self._closed(), self.labels.sample
        picked, drawn = ((row for row in rows if row not in closed) for rows in (self._advice.queue, sample))
        rest = (row for row in range(len(self.entries)) if row not in closed)
        return list(dict.fromkeys(islice(chain(in_turn(picked, drawn, self.labels.given), rest), QUEUED)))

    def _doubted(self) -> Iterator[dict[str, Any]]:
        for row, likelier in self._advice.doubted.items():
            is_open = self.labels.name_of(row) not in ("", REMOVE, likelier) and not self.labels.is_kept(row)
            if is_open and self._are_classes(likelier):
                yield self.described(row) | {"guess": likelier}

    def _are_classes(self, cell: str) -> bool:
        """The model may not have heard of a rename yet."""
        return set(self.labels.names_in(cell)) <= set(self.labels.classes)

    def _embed(self) -> None:
        order, fitted_at = sorted(range(len(self.entries)), key=lambda row: row not in self.labels.given), 0
        with closing(
            self.vectors.embed(self.entries, order, self.reader, cache_beside(self.labels.file.file))
        ) as batches:
            for _ in batches:
                if self._stops.is_set():
                    return
                if (count := int(self.vectors.is_embedded.sum())) >= _GROWTH * fitted_at:
                    fitted_at = count
                    self._has_more_vectors.set()
                self._news += 1
        self._has_more_vectors.set()

    def _refit(self) -> None:
        task = task_named(SEVERAL_LABELS) if self.labels.is_several else ONE_LABEL
        # They are checked, but teach nothing, not even which picture to offer.
        held_out = {row for row, entry in enumerate(self.entries) if entry.split not in ("train", UNLABELLED)}
        while not self._stops.wait(_LOOK_EVERY):
            changes, given = self.labels.changes, self.labels.given
            if changes == self._fitted_to and not self._has_more_vectors.is_set():
                continue
            self._fitted_to = -1
            self._has_more_vectors.clear()
            if (is_open := self.vectors.is_embedded.clone()).any():
                labels = {row: label for row, label in given.items() if is_open[row] and label.name != REMOVE}
                is_open[[*given, *self.labels.skipped.copy()]] = False
                self._advice = advice = advise(
                    self.vectors.networks,
                    labels,
                    is_open.nonzero()[:, 0],
                    self.vectors.copies.clone(),
                    task,
                    self.labels.sample,
                    held_out,
                )
                earlier = {count: share for count, share in self._history.items() if count < advice.scored}
                self._history = earlier | ({advice.scored: advice.accuracy.value} if advice.accuracy else {})
            self._fitted_to, self._news = changes, self._news + 1

    def _reporting(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:  # labelling goes on without a model
            log.warning("The model has stopped: %s", error, exc_info=not isinstance(error, FewdistillError))
            self._trouble = f"The model has stopped, but your labels are still saved. {error}"
            self._news += 1


def _has_several_labels(file: LabelFile) -> bool | None:
    """As at the last start. A semicolon alone could be a slip, or part of a name."""
    if file.labels and "classes" in file.memos:
        return file.memos["classes"]["are_several"] or None
    grid = LabelFile.grid_of(file.file)
    column = roles_of(grid.headings).index("label")
    joined = [
        cell for row in grid.rows.values() for cell in row[column : column + 1] if ";" in cell or cell == NONE
    ]
    require(
        not joined,
        f"{file.file} has the label {''.join(joined[:1])}. Pass --multi_label if a picture may have several "
        "labels, or --multi_label false if that is one class.",
    )
    return None


@contextmanager
def open_session(
    images: Path | None,
    out: Path,
    data: str | None,
    multi_label: bool | None = None,
    flags: Sequence[Flag] = (),
) -> Iterator[Session]:
    require(out.suffix.lower() == ".csv", f"--out is {out}. Give the name of a CSV file, such as labels.csv.")
    require(images or data, "Give a folder to label as --images, or labels to check as --data.")
    require(not images or images.is_dir(), f"--images is {images}, which is not a folder.")
    LabelFile.grid_of(out)
    lock = cache_beside(out) / ".lock"
    require(not is_claimed(lock), f"Another `fewdistill label` has {out} open. Use its page, or stop it.")
    lock.parent.mkdir(parents=True, exist_ok=True)
    with claim(lock), (session := Session(images, out, data, multi_label, flags)).working():
        yield session
