"""The default recipe as a cluster runs it: killed, on two processes, and extended. Its networks are tiny."""

import json

import pytest
import torch
from pytorch_lightning import Trainer

from fewdistill.cli import main
from fewdistill.runs.folder import Run
from fewdistill_core.artifacts import PREDICTIONS, Artifact
from fewdistill_core.errors import FewdistillError
from lightning_modules import MetaDistiller
from support.commands import LOOPBACK, before_each_step, finish, manifest, start, wait_until, weights
from support.networks import same_state
from support.pictures import COLOURS, class_folders
from support.stored import small_networks

pytestmark = pytest.mark.slow
FLAGS = (*small_networks(), "--report", "false", "--baseline", "false", "--data.test_share", 0.3)


def callback(name, folder):
    return (
        "--trainer.callbacks",
        json.dumps([{"class_path": f"support.ranks.{name}", "init_args": {"folder": str(folder)}}]),
    )


def answers(run, split):
    return Artifact.open(run / "student", "student").tensors(PREDICTIONS)[f"{split}_logits"]


@pytest.fixture(scope="module")
def run(tmp_path_factory, colours):
    root = tmp_path_factory.mktemp("jobs")
    pile = class_folders(root / "pile", dict.fromkeys(COLOURS, 10), first=100)
    flags = ("run", "--data", colours, "--unlabelled", pile, "--out", root / "run", *FLAGS)
    assert main([str(word) for word in flags]) == 0
    return root / "run"


def test_killed_in_its_steps_it_resumes_to_the_same_student(cli, run, tmp_path):
    flags = ("--reuse", run, "--out", tmp_path / "run", "--checkpoint_seconds", 0)
    job = start(
        "fit",
        "--config",
        "configs/meta_distiller.yaml",
        *flags,
        *callback("WaitForSigterm", tmp_path),
        environment=LOOPBACK,
    )
    wait_until(lambda: (tmp_path / "waiting").exists() or job.poll() is not None)
    job.kill()
    finish(job, -9)
    assert Run.stored(tmp_path / "run").settings["trainer"] == Run.stored(run).settings["trainer"]
    assert "Resuming" in cli("run", "--out", tmp_path / "run", "--trainer.callbacks", "[]").err
    assert weights(tmp_path / "run") == weights(run)
    assert answers(tmp_path / "run", "cross_validated").equal(answers(run, "cross_validated"))


def test_two_processes_start_from_one_fit_and_end_alike(run, tmp_path):
    flags = (
        "--reuse",
        run,
        "--out",
        tmp_path / "run",
        "--trainer.devices",
        2,
        *callback("SaveEachRank", tmp_path),
    )
    assert finish(start("run", *flags, environment=LOOPBACK)).count("The model is in") == 1
    (first, last), (other_first, other_last) = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    assert same_state(first, other_first) and same_state(last, other_last) and not same_state(first, last)
    torch.testing.assert_close(answers(tmp_path / "run", "cross_validated"), answers(run, "cross_validated"))
    assert manifest(tmp_path / "run/student")["metrics"]["test_accuracy"] == 1


class Subclass(MetaDistiller):
    pass


def test_a_subclass_keeps_the_stored_frozen_layers_and_still_gets_images(cli, run, tmp_path, monkeypatch):
    steps = set()
    before_each_step(monkeypatch, lambda student, batch: steps.add((*student.caches, *batch[0].shape[1:])))
    cli("run", "--reuse", run, "--out", tmp_path, "--meta_distiller.class_path", f"{__name__}.Subclass")
    assert steps == {("frozen_layers", 3, 32, 32)} and weights(tmp_path) == weights(run)


def test_a_head_alone_takes_no_step(cli, run, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "fewdistill.training.stage_cli.StageCLI._take_steps", lambda *_, **__: pytest.fail("a step")
    )
    cli("run", "--reuse", run, "--out", tmp_path, "--meta_distiller.steps", 0)
    assert answers(tmp_path, "cross_validated").equal(answers(run, "cross_validated"))
    assert manifest(tmp_path / "student")["metrics"]["test_accuracy"] == 1


def test_a_head_that_was_never_fitted_is_not_trained():
    images, labels = torch.rand(4, 3, 16, 16), torch.arange(4) % 2
    student = MetaDistiller("small_resnet", pretrained=False, start_from_probe=True, beta=0, gamma=0).build(
        2, 16, images
    )
    with pytest.raises(FewdistillError, match="head fitted first"):
        Trainer(accelerator="cpu", max_steps=1, limit_val_batches=0, barebones=True).fit(
            student, [(images, labels)]
        )
