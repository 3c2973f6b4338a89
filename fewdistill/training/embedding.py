"""The job that shows a frozen network each image once, and fits its probe."""

import logging
import os
import signal
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError

from callbacks.history import HISTORY
from callbacks.progress import progress_bar
from datamodules import ImageDataModule
from datamodules.whole_images import WholeImages
from fewdistill.runs.folder import Run
from fewdistill.runs.jobs import EMBEDDINGS, FAILURE, LOCK, STUDENT, recording_failure
from fewdistill.settings.overrides import Settings
from fewdistill.settings.trainer import placement
from fewdistill_core.artifacts import MANIFEST, WEIGHTS, Artifact, is_finished, serialise, write_artifact
from fewdistill_core.errors import FewdistillError, Terminated, require
from fewdistill_core.files import claim, digest_of, remove_partial_files, write_bytes, write_json
from fewdistill_core.networks import Network, build_network, freeze
from fewdistill_core.scores import accuracies
from fewdistill_core.seeding import seeded
from fewdistill_core.sources.embeddings import KIND, VECTORS, Embeddings, embedding_in, widths_of
from fewdistill_core.sources.probe import fit_probe
from fewdistill_core.sources.source import fingerprint, place

log = logging.getLogger("fewdistill")


def external_network(run: Run, data: ImageDataModule) -> Network:
    """Frozen, and the same in every job even where its weights are random."""
    distiller = run.stage(STUDENT)
    with seeded(run.settings["seed"], "external"):
        return freeze(build_network(distiller.external_spec(data.image_size), distiller.external_pretrained))


def images_to_embed(run: Run, data: ImageDataModule, network: Network) -> WholeImages:
    """A network that runs on every batch gets the student's pixels, so its probe must too."""
    distiller = run.stage(STUDENT)
    if distiller.external_once:
        return data.whole_images(network.image_size, True, distiller.remixes)
    return data.whole_images(data.image_size)


def embed(run: Run, data: ImageDataModule, trainer: Settings) -> None:
    """Make the run's embeddings unless it has them. Only images that no earlier job embedded are run."""
    folder = run.folder / EMBEDDINGS.name
    if run.is_done(EMBEDDINGS):
        return
    folder.mkdir(parents=True, exist_ok=True)
    with claim(folder / LOCK, str(folder)), recording_failure(folder), _stopping_on_sigterm():
        if run.is_done(EMBEDDINGS):
            return
        started = time.monotonic()
        remove_partial_files(folder)
        (folder / FAILURE).unlink(missing_ok=True)
        network = external_network(run, data)
        images = images_to_embed(run, data, network)
        shelf = _Shelf(run, digest_of(fingerprint(network), asdict(data.reader), images.size))
        place(network, *placement(trainer))
        _embed_missing(network, images, shelf, run.settings["checkpoint_seconds"], data.batch_size)
        _save(run, data, network, Embeddings.joined(shelf.parts).of(images.names), shelf)
        write_json(folder / HISTORY, {"seconds": time.monotonic() - started, "rows": []})
        shelf.clear_own()


class _Shelf:
    """One network's vectors of images read in one way: from artifacts, and from the parts that jobs leave."""

    def __init__(self, run: Run, key: str) -> None:
        self.key, self.parts = key, []
        places = [cache / f"embeddings-{key}" for cache in run.caches]
        self._own = places[-1]
        self._writable = next((own for own in places if os.access(own.parent, os.W_OK)), self._own)
        for folder in filter(is_finished, (own / EMBEDDINGS.name for own in (*run.bases, run.folder))):
            with suppress(FewdistillError):  # what is damaged is made again
                if Artifact.open(folder, KIND).manifest["vectors_key"] == key:
                    self.parts.append(Embeddings.open(folder))
        for file in (file for own in places for file in sorted(own.glob("*.safetensors"))):
            with suppress(SafetensorError, OSError):
                self.parts.append(Embeddings.from_tensors(safetensors.torch.load(file.read_bytes())))

    def add(self, batches: Sequence[Embeddings]) -> None:
        if batches:
            self.parts.append(Embeddings.joined(batches))
            write_bytes(self._writable / f"{uuid.uuid4().hex}.safetensors", serialise(self.parts[-1].tensors()))

    def clear_own(self) -> None:
        """The artifact has them now. Those in a reused run's cache stay for its other trials."""
        for file in self._own.glob("*.safetensors"):
            file.unlink(missing_ok=True)


@torch.no_grad()
def _embed_missing(network: Network, images: WholeImages, shelf: _Shelf, seconds: float, batch: int) -> None:
    known = {name for part in shelf.parts for name in part.names}
    missing = np.array(sorted({name: at for at, name in enumerate(images.names) if name not in known}.values()))
    log.info(
        "Embedding %d images%s.",
        len(missing),
        f"; {len(images.names) - len(missing)} more are known" * bool(known),
    )
    unsaved, saved_at = [], time.monotonic()
    try:
        with progress_bar(None, EMBEDDINGS.name, len(missing)) as bar:
            for positions in (missing[start : start + batch] for start in range(0, len(missing), batch)):
                vectors = embedding_in(network(images.at(positions).to(network.mean.device))).half().cpu()
                require(vectors.isfinite().all(), "The external network's embeddings are not finite.")
                unsaved.append(Embeddings([images.names[at] for at in positions], vectors, widths_of(network)))
                bar.update(len(positions))
                if time.monotonic() - saved_at >= seconds:
                    shelf.add(unsaved)
                    unsaved, saved_at = [], time.monotonic()
    finally:
        shelf.add(unsaved)


def _save(run: Run, data: ImageDataModule, network: Network, embeddings: Embeddings, shelf: _Shelf) -> None:
    training, folder = data.training_set(), run.folder / EMBEDDINGS.name
    vectors = embeddings.vectors[data.splits["train"].counted].float()
    fitted = fit_probe(vectors, training.labels, len(data.class_names), embeddings.widths, training.groups)
    if fitted.probe.depths > 1:
        log.info(
            "The external network tells these classes apart best with its last %d depths.", fitted.probe.depths
        )
    assert network.spec
    manifest = {
        "kind": KIND,
        **run.provenance(EMBEDDINGS, data),
        "architecture": asdict(network.spec),
        "preprocessing": {"image_size": network.image_size, **asdict(data.reader), **network.normalisation},
        "vectors_key": shelf.key,
        "metrics": accuracies(fitted.held_out, training.labels, "held_out"),
    }
    if is_finished(folder):
        shelf.add([embeddings])  # so that a kill between the two artifacts loses nothing
        (folder / MANIFEST).unlink()
    write_artifact(folder, manifest, {VECTORS: embeddings.tensors(), WEIGHTS: fitted.tensors()})


@contextmanager
def _stopping_on_sigterm() -> Iterator[None]:
    def stop(*_: Any) -> None:
        raise Terminated

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)
