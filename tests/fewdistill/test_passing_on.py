"""`--mean_ms`: a student that passes its least sure images on to DINOv2."""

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

import fewdistill
from fewdistill.cli import main
from fewdistill.planning import students
from fewdistill.settings.general import General
from fewdistill_core.deploy.latency import Cost
from fewdistill_core.fitting.fit import fit
from fewdistill_core.fitting.gate import Gate, held_out_on_altered, safe_share
from fewdistill_core.tasks import ONE_LABEL
from support.commands import REPOSITORY, manifest
from support.pictures import marked, save
from support.vectors import examples, features

SHORT = (
    *("--student", "mobilenetv4_conv_small", "--image_size", 32, "--meta_distiller.external_size", 56),
    *("--meta_distiller.steps", 0, "--meta_distiller.remixes", 20, "--baseline", False),
    *("--trainer.accelerator", "cpu"),
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("passing_on")
    for number in range(128):
        save(
            marked(number),
            root / "data" / ("train" if number < 80 else "test") / f"{number % 8}" / f"{number}.png",
        )
    with pytest.MonkeyPatch.context() as patch:  # the share must not depend on this machine's speed
        patch.setattr("fewdistill_core.deploy.latency.measured_cost", lambda *_: Cost(1, 10))
        patch.setattr("fewdistill_core.deploy.latency.cost_of", lambda *_: Cost(10, 20))
        assert (
            main(
                [
                    str(word)
                    for word in ("run", "--data", root / "data", "--out", root / "run", "--mean_ms", 5, *SHORT)
                ]
            )
            == 0
        )
    return root / "run"


@pytest.mark.parametrize("share", [0, 0.2, 1])
def test_the_gate_passes_the_least_sure_share(share):
    unsureness = torch.rand(50, generator=torch.Generator().manual_seed(0))
    assert (unsureness > Gate.passing(share, unsureness, [1, 1]).unsureness).sum() == 50 * share


@pytest.mark.parametrize(
    ("budget", "chosen"),
    [
        ({"mean_ms": 21}, "tf_efficientnet_b0, 192 px"),
        ({"mean_ms": 13}, "tf_efficientnet_b0, 160 px"),
        ({"mean_ms": 13, "max_ms": 20}, "tf_efficientnet_b0, 192 px"),
        ({"mean_ms": 200}, "vit_small_patch14_dinov2, 224 px"),
    ],
)
def test_the_first_network_leaves_time_for_the_second_where_that_gains(monkeypatch, budget, chosen):
    monkeypatch.setattr(students, "timed", lambda candidate: candidate)
    assert students.shortlist(General(**budget), {"data": {}})[0].title == chosen


def test_the_run_keeps_its_mean_time_and_reports_what_predict_gives(cli, run):
    gate, metrics = manifest(run / "student")["gate"], json.loads((run / "metrics.json").read_text())
    assert gate["share"] == pytest.approx(safe_share(0.4, 80)) and metrics["options"]["rows"][0]["ms"] <= 5
    printed = cli("predict", "--model", run, "--images", run.parent / "data" / "test")
    right = [f"/{row['label']}/" in row["path"] for row in csv.DictReader(io.StringIO(printed.out))]
    assert np.mean(right) == pytest.approx(metrics["student"]["test_accuracy"])
    assert np.mean(right) > metrics["options"]["passing_on"]["test"][0]
    assert 5 < int(re.search(r"(\d+) of 48 images .* were passed on", printed.err)[1]) < 30
    assert "Accuracy against mean time" in (run / "report.html").read_text()


def test_one_file_runs_its_second_network_only_where_needed(cli, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run / "student", "student")
    cli("export", "--model", "student", "--out", "pair.onnx")
    assert "plain onnx" in cli("export", "--model", "student", "--int8", "--out", "x.onnx", status=1).err
    cli("export", "--model", "student", "--familiar", "--out", "all.onnx")
    assert os.stat("pair.onnx").st_size < os.stat("all.onnx").st_size - 10_000  # noqa: PTH116
    student, files = fewdistill.load_student("student"), sorted(run.parent.glob("data/test/*/*"))[::3]
    predictions = list(student.predict(files, 8))
    images = np.stack([student.pixels(file) for file in files]).transpose(0, 3, 1, 2) / np.float32(255)
    expected = np.array([[dict(each.top)[name] for name in student.classes] for each in predictions])
    (options := onnxruntime.SessionOptions()).enable_profiling = True
    session = onnxruntime.InferenceSession("pair.onnx", options)
    assert session.run(None, {"images": images})[0] == pytest.approx(expected, abs=1e-3)
    with open(session.end_profiling()) as events:  # noqa: PTH123
        turns = sum(event["args"].get("op_name") == "ScatterND" for event in json.load(events))
    assert 0 < turns == sum(each.passed_on for each in predictions) < len(files)
    if python := os.environ.get("FEWDISTILL_TEST_RUNTIMES"):
        np.save("images.npy", images)
        printed = subprocess.check_output(
            [python, REPOSITORY / "tests/support/other_runtimes.py", "images.npy", "pair.onnx"]
        )
        for probabilities in json.loads(printed)["pair.onnx"].values():
            assert np.abs(np.array(probabilities) - expected).mean() < 0.01


def test_suggest_guesses_as_predict_does(run, tmp_path):
    for number in range(128, 152):
        save(marked(number), tmp_path / f"{number}.png")
    picks = fewdistill.suggest(run, tmp_path, count=6)
    predictions = list(fewdistill.load_student(run).predict(pick.path for pick in picks))
    assert any(each.passed_on for each in predictions)
    assert [pick.confidence for pick in picks] == pytest.approx(
        [each.confidence for each in predictions], abs=1e-4
    )


def test_the_second_network_sees_what_the_first_crops_off_as_it_does_in_the_export(run, monkeypatch):
    student, images, seen = fewdistill.load_student(run), torch.rand(1, 3, 32, 32), {}
    student.centre_crop, student.gate = 0.75, Gate(-1, student.gate.says)
    session = SimpleNamespace(run=lambda _, inputs: seen.update(inputs) or [np.zeros((1, 8))])
    monkeypatch.setattr("fewdistill_core.deploy.student._session_of", lambda *_: session)
    student(images)
    assert np.array_equal(seen["images"], images)


@pytest.mark.parametrize("kept", [1, 0.7])
def test_held_out_answers_on_altered_images_are_as_good_as_those_on_new_ones(kept):
    torch.manual_seed(0)
    labels, centres = torch.arange(2200) % 5, 0.15 * torch.randn(5, 400)
    vectors = centres[labels] + torch.randn(2200, 400)
    altered = kept * vectors + (1 - kept**2) ** 0.5 * torch.randn(2200, 400)
    probe, held_out = fit(ONE_LABEL, [features(vectors[:200])], examples(labels[:200])).panel.probes[0]
    estimated = held_out_on_altered(held_out, probe(vectors[:200]), probe(altered[:200]))
    is_right = torch.cat([estimated, probe(altered[200:])]).argmax(1) == labels
    assert abs(is_right[:200].float().mean() - is_right[200:].float().mean()) < 0.08
