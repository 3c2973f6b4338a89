"""The default recipe without a budget: a cascade, from the command to its exports."""

import csv
import io
import json
import os
import re
import shutil
import subprocess
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import fewdistill
from fewdistill.cli import main
from fewdistill.estimator.frozen import FrozenNetwork
from fewdistill_core.budget import Cost
from fewdistill_core.cascade import Stage
from fewdistill_core.deploy.light import as_inputs
from support.commands import REPOSITORY, manifest
from support.pictures import linked


@pytest.fixture(scope="module")
def run(tmp_path_factory, real_data):
    root = tmp_path_factory.mktemp("cascade")
    for split, count in {"train": 5, "test": 6}.items():
        for folder in sorted((real_data / "cifar10" / split).iterdir()):
            linked(sorted(folder.iterdir())[::40][:count], root / "data" / split / folder.name)
    flags = ("--data", root / "data", "--out", root / "run", "--trainer.accelerator", "cpu")
    assert main([str(word) for word in ("run", *flags)]) == 0
    return root / "run"


def test_it_beats_its_first_network_and_every_command_gives_the_figure_that_it_reports(cli, run):
    student, tests = manifest(run / "student"), run.parent / "data" / "test"
    accuracy = student["metrics"]["test_accuracy"]
    assert len(student["cascade"]) == 2 and accuracy > student["single"]["metrics"]["test_accuracy"] + 0.04
    printed = cli("predict", "--model", run, "--images", tests)
    right = [f"/{row['label']}/" in row["path"] for row in csv.DictReader(io.StringIO(printed.out))]
    assert np.mean(right) == pytest.approx(accuracy) and accuracy > 0.85
    passed = 100 - int(re.search(r"Answered by the first network (\d+)%", printed.err)[1])
    assert passed == pytest.approx(100 * student["cascade"][0]["share"], abs=2) and 0 < passed < 100
    tested = cli("test", "--config", "configs/meta_distiller.yaml", "--out", run).out
    assert re.search(rf"student/test_accuracy +{accuracy:.1%}", tested)


def test_its_first_network_is_exported_alone_with_its_own_accuracy(cli, run, tmp_path):
    alone = manifest(run / "student")["single"]["metrics"]["test_accuracy"]
    printed = cli("export", "--model", run, "--single", "--out", tmp_path / "one.onnx").out
    assert f"{alone:.1%}" in printed and (tmp_path / "one.onnx").stat().st_size < 17e6
    student, files = fewdistill.load_student(run), sorted(run.parent.glob("data/test/*/*"))
    images = as_inputs(np.stack([student.pixels(file) for file in files]))
    (probabilities,) = onnxruntime.InferenceSession(tmp_path / "one.onnx").run(None, images)
    assert np.mean(probabilities.argmax(1) == np.arange(60) // 6) == pytest.approx(alone)
    assert "first network" in cli("export", "--model", run, "--format", "timm", "--out", tmp_path / "timm").out


def test_a_mean_time_passes_fewer_images_on(cli, run, tmp_path, monkeypatch):
    table = {
        "tf_efficientnet_b0": Cost(10, 16),
        "vit_small_patch14_dinov2": Cost(50, 23),
        "vit_base_patch14_dinov2": Cost(170, 102),
    }
    # The gates must not depend on this machine's speed.
    monkeypatch.setattr(FrozenNetwork, "cost", lambda own: table[own.spec.network.name.partition(".")[0]])
    monkeypatch.setattr("fewdistill.estimator.candidates.timed", lambda candidate: candidate)
    outputs = ("--onnx", "false", "--report", "false")
    cli("run", "--from", run, "--out", tmp_path, "--mean_ms", 35, *outputs)
    ours, unbounded = (manifest(own / "student")["cascade"] for own in (tmp_path, run))
    assert 0 < sum(stage["share"] for stage in ours) < sum(stage["share"] for stage in unbounded)
    assert 10 + sum(stage["share"] * stage["ms"] for stage in ours) < 45


def test_with_one_image_for_each_class_every_stage_is_asked(run):
    train, tests = (sorted(run.parent.glob(f"data/{split}/*/*")) for split in ("train", "test"))
    model = fewdistill.FewShotClassifier(device="cpu").fit(
        train[::5], [path.parent.name for path in train[::5]]
    )
    assert [stage["share"] for stage in model.artifact_.manifest["cascade"]] == [1, 1]
    assert model.score(tests, [path.parent.name for path in tests]) > 0.6


def test_one_file_runs_its_later_stages_only_where_needed(cli, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run / "student", "student")
    cli("export", "--model", "student", "--out", "cascade.onnx")
    cli("export", "--model", "student", "--familiar", "--out", "all.onnx")
    assert os.stat("cascade.onnx").st_size < os.stat("all.onnx").st_size - 10_000  # noqa: PTH116
    student, files = fewdistill.load_student("student"), sorted(run.parent.glob("data/test/*/*"))[::5]
    predictions = list(student.predict(files, 10))
    images = np.stack([student.pixels(file) for file in files]).transpose(0, 3, 1, 2) / np.float32(255)
    expected = np.array([[dict(each.top)[name] for name in student.classes] for each in predictions])
    (options := onnxruntime.SessionOptions()).enable_profiling = True
    session = onnxruntime.InferenceSession("cascade.onnx", options)
    assert session.run(None, {"images": images})[0] == pytest.approx(expected, abs=1e-3)
    with open(session.end_profiling()) as events:  # noqa: PTH123
        turns = sum(event["args"].get("op_name") == "ScatterND" for event in json.load(events))
    assert 0 < turns == sum(each.stage - 1 for each in predictions) < 2 * len(files)
    cli("export", "--model", "student", "--any_size", "--out", "any.onnx")
    raw = np.stack([Image.open(file).convert("RGB") for file in files])
    assert (
        np.abs(onnxruntime.InferenceSession("any.onnx").run(None, {"images": raw})[0] - expected).mean() < 0.003
    )
    if python := os.environ.get("FEWDISTILL_TEST_RUNTIMES"):
        np.save("images.npy", images)
        printed = subprocess.check_output(
            [python, REPOSITORY / "tests/support/other_runtimes.py", "images.npy", "cascade.onnx"]
        )
        for probabilities in json.loads(printed)["cascade.onnx"].values():
            assert np.abs(np.array(probabilities) - expected).mean() < 0.01


def test_suggest_guesses_as_predict_does(run, real_data, tmp_path):
    linked(sorted((real_data / "cifar10/test/cat").iterdir())[1:13], tmp_path)
    picks = fewdistill.suggest(run, tmp_path, count=3)
    predictions = list(fewdistill.load_student(run).predict(pick.path for pick in picks))
    assert any(each.passed_on for each in predictions)
    assert [pick.confidence for pick in picks] == pytest.approx(
        [each.confidence for each in predictions], abs=1e-4
    )


def test_a_later_stage_sees_what_the_first_crops_off_as_it_does_in_the_export(run, monkeypatch):
    student, images, seen = fewdistill.load_student(run), torch.rand(1, 3, 192, 192), {}
    student.centre_crop, student.stages = 0.75, [Stage(-1, [1, 1])]
    session = SimpleNamespace(run=lambda _, inputs: seen.update(inputs) or [np.zeros((1, 10))])
    monkeypatch.setattr("fewdistill_core.deploy.light.session_of", lambda *_, **__: session)
    student(images)
    assert np.array_equal(seen["images"], images)


@pytest.mark.exhaustive
def test_a_machine_without_the_conversion_exports_the_same(cli, run, tmp_path, monkeypatch):
    monkeypatch.setenv("FEWDISTILL_HOME", str(tmp_path / "empty"))
    assert (
        "get `predict`'s label" in cli("export", "--model", run, "--single", "--out", tmp_path / "x.onnx").out
    )


def test_of_many_labelled_images_the_slowest_network_sees_a_sample(cli, run, tmp_path, monkeypatch):
    monkeypatch.setattr("fewdistill.estimator.slow_networks._SAMPLE", 30)
    monkeypatch.setattr("fewdistill.estimator.slow_networks._LEAST_PER_CLASS", 3)
    cli("run", "--from", run, "--out", tmp_path, "--onnx", "false", "--report", "false")
    student, whole = manifest(tmp_path / "student"), manifest(run / "student")
    assert len(student["cascade"]) == len(list(tmp_path.glob("teachers/*"))) == 2
    assert student["images"] == whole["images"] and student["cascade"][1]["share"] > 0
    for figure in ("test_accuracy", "cross_validated_accuracy"):
        assert student["metrics"][figure] == pytest.approx(whole["metrics"][figure], abs=0.07)
