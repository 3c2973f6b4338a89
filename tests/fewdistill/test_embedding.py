"""The job that embeds the images, without training a student."""

import os
import shutil
import signal
from collections import Counter

import pytest
import torch

from datamodules.loaders import Feed
from datamodules.whole_images import WholeImages
from fewdistill.runs.folder import Run
from fewdistill.runs.jobs import STUDENT
from fewdistill.training.assembly import assemble
from fewdistill.training.embedding import frozen_network
from fewdistill_core.features.embeddings import Embeddings
from fewdistill_core.images.reading import Reader
from fewdistill_core.networks import Network
from support.commands import TINY, manifest, snapshot
from support.pictures import COLOURS, class_folders, picture

ONCE = (
    *("--external", "small_resnet", "--meta_distiller.external_pretrained", "false", "--teachers", 0),
    *("--meta_distiller.external_once", "--meta_distiller.gamma", 0, "--meta_distiller.beta", 0),
    *("--meta_distiller.soft_labels", 1, "--meta_distiller.embedding", 1, "--meta_distiller.external_size", 24),
)


@pytest.fixture
def seen(monkeypatch):
    """The images that the external network is run on, leaving out the single ones that probe it."""
    images, normalised = [], Network.normalised

    def noted(self, batch):
        images.extend(batch if batch.shape[2] == 24 and len(batch) > 1 else ())
        return normalised(self, batch)

    monkeypatch.setattr(Network, "normalised", noted)
    return images


def test_it_sees_each_image_once_in_detail_that_the_student_lacks(cli, colours, tmp_path, seen):
    assert "100.0% right held out" in cli("embed", "--data", colours, "--out", tmp_path, *TINY, *ONCE).out
    originals = {picture(label, number).tobytes() for label in COLOURS for number in range(10)}
    shown = {(255 * image).round().byte().permute(1, 2, 0).cpu().numpy().tobytes() for image in seen}
    assert len(shown & originals) == len(seen) == 30
    assert cli("status", tmp_path).out.split()[4:6] == ["embeddings", "done"]


def test_thirty_more_images_are_thirty_more_passes_and_another_input_size_is_none(cli, tmp_path, seen):
    flags = (
        "--data",
        class_folders(tmp_path / "data"),
        "--out",
        tmp_path / "run",
        *TINY,
        *ONCE,
        "--data.test_share",
        0,
    )
    cli("embed", *flags)
    class_folders(tmp_path / "data", first=10)
    assert "Embedding 30 images with small_resnet." in cli("embed", *flags).err
    cli("embed", *flags, "--image_size", 20)
    assert len(seen) == len(Embeddings.open(tmp_path / "run" / "embeddings").names) == 60


def test_a_single_fit_makes_them_and_runs_that_reuse_it_share_them(cli, colours, tmp_path, seen):
    cli(
        "fit",
        "--config",
        "configs/meta_distiller.yaml",
        "--data",
        colours,
        "--out",
        tmp_path / "a",
        *TINY,
        *ONCE,
    )
    before = snapshot(tmp_path / "a")
    cli(
        "fit",
        "--config",
        "configs/meta_distiller.yaml",
        "--reuse",
        tmp_path / "a",
        "--out",
        tmp_path / "b",
        "--model.lr",
        0.1,
    )
    assert (
        len(seen) == 30 and not (tmp_path / "b" / "embeddings").exists() and snapshot(tmp_path / "a") == before
    )


def test_trials_share_what_the_reused_run_lacks(cli, run_copy, tmp_path, seen):
    for name in "ab":
        cli("embed", "--reuse", run_copy, "--out", tmp_path / name, *ONCE)
    assert len(seen) == 30


def test_a_stopped_job_keeps_what_it_has_done(cli, colours, tmp_path, seen, monkeypatch):
    flags, at = ("--data", colours, "--out", tmp_path, *TINY, *ONCE), WholeImages.at
    with monkeypatch.context() as patch:
        patch.setattr(
            WholeImages, "at", lambda *a: os.kill(os.getpid(), signal.SIGTERM) if len(seen) == 24 else at(*a)
        )
        cli("embed", *flags, status=143)
    assert "Embedding 6 images with small_resnet." in cli("embed", *flags).err


def test_each_image_and_remix_of_a_batch_gets_its_own_embedding(cli, colours, tmp_path):
    unlabelled = ("--unlabelled", class_folders(tmp_path / "more", first=50), "--trainer.precision", "32-true")
    for remixes in (9, 40):  # the second job takes over the first one's
        flags = (*ONCE, *unlabelled, "--meta_distiller.remixes", remixes, "--meta_distiller.external_size", 16)
        cli("embed", "--data", colours, "--out", tmp_path / "run", *TINY, *flags)
    run = Run.stored(tmp_path / "run")
    data, distiller = run.load_data(), run.paper_jobs.stage(STUDENT)
    data, _ = assemble(run, STUDENT, distiller, data)
    assert data.feed == Feed(unlabelled=True, remixes=40)
    examples, source = data.train_dataloader().examples, distiller.sources["external"]
    batch = examples.batch(examples.members)
    live = source.probe.standardised(
        frozen_network(run, run.paper_jobs.probed_external, False)(batch.images).pooled()
    )
    assert len(live) == 24 + 30 + 40
    torch.testing.assert_close(source.targets(batch).embedding, live, atol=0.05, rtol=0.01)


def test_they_open_without_the_run_the_network_or_lightning(cli, colours, tmp_path):
    cli("embed", "--data", colours, "--out", tmp_path / "run", *TINY, *ONCE)
    alone = shutil.copytree(tmp_path / "run" / "embeddings", tmp_path / "alone")
    found = Embeddings.open(alone)
    assert found.vectors.shape == (30, sum(found.widths)) and found.widths == [16, 32, 64, 128]
    assert manifest(alone)["architecture"]["image_size"] == 24


def test_they_are_a_job_of_their_own_on_one_device_of_a_cluster(cli, colours, tmp_path):
    text = cli(
        "submit", "--data", colours, "--out", tmp_path, *TINY, *ONCE, "--gpus", "a100:2", "--dry_run"
    ).out
    embeddings, student = text.split("job=$(")[1:]
    assert (
        "fewdistill embed" in embeddings and "gpu:a100:1" in embeddings and "--ntasks-per-node=1" in embeddings
    )
    assert "afterok" in student and "gpu:a100:2" in student


def test_a_default_run_decodes_each_file_once(cli, colours, tmp_path, monkeypatch):
    decoded, read = Counter(), Reader.picture
    monkeypatch.setattr(Reader, "picture", lambda self, source: decoded.update([source]) or read(self, source))
    short = ("--meta_distiller.steps", 2, "--teachers", 1, "--teacher.steps", 1, "--merger.steps", 1)
    small = ("--student", "small_resnet", "--image_size", 16, "--report", "false", "--onnx", "false")
    external = ("--external", "small_resnet", "--meta_distiller.external_pretrained", "false")
    cli("run", "--data", colours, "--out", tmp_path, *short, *small, *external)
    assert list(decoded.values()) == [1] * 30
