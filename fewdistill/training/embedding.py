"""The job that shows a frozen network each image once, and fits its probe."""

import logging
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from callbacks.history import HISTORY
from datamodules import ImageDataModule
from datamodules.whole_images import WholeImages
from fewdistill.exits import on_sigterm, stop_now
from fewdistill.runs.folder import Run
from fewdistill.runs.jobs import EMBEDDINGS, FAILURE, LOCK, recording_failure
from fewdistill.settings.devices import placement
from fewdistill.settings.overrides import Settings
from fewdistill_core.artifacts import MANIFEST, WEIGHTS, Artifact, is_finished, write_artifact
from fewdistill_core.errors import FewdistillError, require
from fewdistill_core.features.embeddings import BELIEFS, KIND, Embeddings, vectors_file
from fewdistill_core.features.extraction import Embedder
from fewdistill_core.features.shelf import Shelf, cache_beside
from fewdistill_core.files import claim, remove_partial_files, write_json
from fewdistill_core.fitting.fit import Recipe, fit
from fewdistill_core.fitting.panel import Panel
from fewdistill_core.fitting.probe import FittedProbe
from fewdistill_core.images.reading import Reader
from fewdistill_core.images.sizes import Size
from fewdistill_core.networks import Network, NetworkSpec, build_network, freeze
from fewdistill_core.progress import progress_bar
from fewdistill_core.seeding import seeded
from fewdistill_core.sources.source import fingerprint

log = logging.getLogger("fewdistill")


def frozen_network(run: Run, spec: NetworkSpec, pretrained: bool) -> Network:
    """The same in every job, even where its weights are random."""
    with seeded(run.general.seed, "external"):
        return freeze(build_network(replace(spec, weights=run.commits.get(spec.name)), pretrained))


def embedder_of(run: Run, number: int, network: Network, trainer: Settings) -> Embedder:
    is_external = not number and run.probes_external and run.student.external_once
    device, dtype = placement(trainer)
    if (
        not is_external
        and network.spec
        and str(network.spec) == f"{run.student.backbone} at {run.data.image_size}"
    ):
        dtype = torch.float32  # as it is deployed, so that the student's own head can be fitted to these too
    return Embedder(network, device, dtype, is_external and run.student.external_int8)


def images_to_embed(run: Run, data: ImageDataModule, number: int, network: Network) -> list[WholeImages]:
    """Training images, unlabelled ones and remixes, and then the held-out ones, which score the probe."""
    if not _sees_whole_images(run, number):
        return [data.whole_images(data.image_size)]  # it runs on the student's pixels, so its probe must too
    return [
        data.whole_images(network.image_size, True, run.student.remixes),
        data.held_out_images(network.image_size),
    ]


def embed(run: Run, data: ImageDataModule, trainer: Settings) -> None:
    """Make the run's embeddings unless it has them. Only images that no earlier job embedded are run."""
    folder = run.folder / EMBEDDINGS.name
    if run.is_done(EMBEDDINGS):
        return
    folder.mkdir(parents=True, exist_ok=True)
    with claim(folder / LOCK, str(folder)), recording_failure(folder), on_sigterm(stop_now):
        if run.is_done(EMBEDDINGS):
            return
        started = time.monotonic()
        remove_partial_files(folder)
        (folder / FAILURE).unlink(missing_ok=True)
        networks, by_network, shelves = list[Settings](), [], []
        for number, (spec, pretrained) in enumerate(run.embedded_networks):
            network = frozen_network(run, spec, pretrained)
            parts = images_to_embed(run, data, number, network)
            weights, embedder = fingerprint(network), embedder_of(run, number, network, trainer)
            shelves.append(shelf := _shelf(run, weights, embedder.is_int8, data.reader, parts[0].size))
            _embed_missing(embedder, parts, shelf, run.general.checkpoint_seconds, data.batch_size)
            embeddings = Embeddings.joined(shelf.parts).of(name for part in parts for name in part.names)
            networks.append(
                {"architecture": asdict(network.spec or spec), "widths": embeddings.widths, "key": shelf.key}
            )
            networks[-1]["int8"] = embedder.is_int8
            by_network.append(embeddings)
            if is_finished(folder):
                shelf.add([embeddings])  # so that a kill between the two artifacts loses nothing
        panel, files = _panel(run, by_network, data), {WEIGHTS: dict[str, Tensor]()}
        for number, (embeddings, fitted) in enumerate(zip(by_network, panel.probes, strict=True)):
            networks[number]["metrics"] = _metrics(fitted, embeddings, data, _sees_whole_images(run, number))
            files[vectors_file(number)] = embeddings.tensors()
            files[WEIGHTS] |= {f"{number}.{name}": tensor for name, tensor in fitted.tensors().items()}
        files[WEIGHTS] |= {} if panel.beliefs is None else {BELIEFS: panel.beliefs}
        (folder / MANIFEST).unlink(missing_ok=True)
        entries = {
            "kind": KIND,
            "architecture": networks[0]["architecture"],
            "preprocessing": asdict(data.reader),
        }
        write_artifact(folder, run.provenance(EMBEDDINGS, data) | entries | {"networks": networks}, files)
        write_json(folder / HISTORY, {"seconds": time.monotonic() - started, "rows": []})
        for file in (file for shelf in shelves for file in shelf.files_in(run.caches[-1])):
            file.unlink(missing_ok=True)  # the artifact has them now; a reused run's stay for its other trials


def _shelf(run: Run, weights: str, is_int8: bool, reader: Reader, size: Size) -> Shelf:
    """With the vectors of earlier runs' artifacts, and of the page that made its label files."""
    label_files = [
        Path(file) for file in (run.data.source or "", *run.data.corrections.files) if Path(file).is_file()
    ]
    writable = next((cache for cache in run.caches if os.access(cache, os.W_OK)), run.caches[-1])
    shelf = Shelf(weights, is_int8, reader, size, [*map(cache_beside, label_files), *run.caches], writable)
    for folder in filter(
        is_finished, (base / EMBEDDINGS.name for base in (*run.earlier, *run.bases, run.folder))
    ):
        with suppress(FewdistillError):  # what is damaged is made again
            networks = enumerate(Artifact.open(folder, KIND).manifest["networks"])
            shelf.parts += [
                Embeddings.open(folder, number)
                for number, stored in networks
                if stored["key"] in shelf.usable_keys
            ]
    return shelf


def _embed_missing(
    embedder: Embedder, parts: Sequence[WholeImages], shelf: Shelf, seconds: float, batch_size: int
) -> None:
    network, known = embedder.network, {name for part in shelf.parts for name in part.names}
    missing = [
        np.array(sorted({n: at for at, n in enumerate(part.names) if n not in known}.values()))
        for part in parts
    ]
    count, name = sum(map(len, missing)), network.spec.name if network.spec else ""
    spared = sum(len(part.names) for part in parts) - count
    log.info("Embedding %d images with %s%s.", count, name, f"; {spared} more are known" * bool(known))
    by_part = list(zip(parts, missing, strict=True))
    names = (part.names[at] for part, positions in by_part for at in positions)
    batches = (
        batch for part, positions in by_part for batch in part.batches(positions, batch_size, embedder.device)
    )
    unsaved, saved_at = [], time.monotonic()
    try:
        with progress_bar(EMBEDDINGS.name, count) as bar:
            for vectors in map(embedder.vectors, batches):
                require(vectors.half().isfinite().all(), f"The embeddings of {name} are too large to store.")
                unsaved.append(Embeddings([*islice(names, len(vectors))], vectors.half(), network.widths))
                bar.update(len(vectors))
                if time.monotonic() - saved_at >= seconds:
                    shelf.add(unsaved)
                    unsaved, saved_at = [], time.monotonic()
    finally:
        shelf.add(unsaved)


def _sees_whole_images(run: Run, number: int) -> bool:
    return bool(number or not run.probes_external or run.student.external_once)


def _panel(run: Run, by_network: Sequence[Embeddings], data: ImageDataModule) -> Panel:
    counted, recipe = data.splits["train"].counted, Recipe(run.general.correct_labels)
    networks = [embeddings.features.at(torch.tensor(counted)) for embeddings in by_network]
    return fit(data.task, networks, data.splits["train"].among(counted).examples(), recipe).panel


def _metrics(
    fitted: FittedProbe, embeddings: Embeddings, data: ImageDataModule, has_held_out: bool
) -> dict[str, float]:
    train = data.splits["train"]
    metrics = data.task.metrics(train.among(train.counted).held_out_answers(fitted.held_out), "held_out")
    for name in ("val", "test") if has_held_out else ():
        vectors = embeddings.of(image.digest for image in data.splits[name].images).vectors.float()
        metrics |= data.task.metrics(data.splits[name].answers(fitted.probe(vectors)), name)
    return metrics
