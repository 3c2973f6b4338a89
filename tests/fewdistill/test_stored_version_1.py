"""What format version 1 stored opens whole."""

import json

import pytest
import safetensors.torch
import torch

from support.commands import before_each_step, manifest, snapshot, weights
from support.stored import assert_answers_as_released, stored_copy

DATA = ("--data", "photos")


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(here := stored_copy(1, tmp_path))
    return here


def test_a_stored_student_gives_the_answers_that_it_gave(cli):
    assert_answers_as_released(cli, "finished")


def test_a_finished_run_reports_exports_and_is_not_trained_again(cli, stored):
    before = snapshot(stored / "finished" / "student")
    cli("report", "finished")
    assert "of 4 test images right" in (stored / "finished" / "report.html").read_text()
    for kind in ("onnx", "timm"):
        assert "On 20 real images" in cli("export", "--model", "finished", "--format", kind, "--out", kind).out
    assert "student      done" in cli("status", "finished").out
    assert (
        "Already finished: teachers/00, teachers/01, merger, student."
        in cli("run", "--out", "finished", *DATA).err
    )
    assert snapshot(stored / "finished" / "student") == before


def test_a_run_stopped_in_mid_stage_ends_as_it_would_have(cli, stored):
    assert "Resuming" in cli("run", "--out", "stopped", *DATA).err
    assert_answers_as_released(cli, "stopped", tolerance=0.02)  # another processor rounds differently
    ours, theirs = (
        safetensors.torch.load(weights(stored / run))["fc.weight"] for run in ("stopped", "finished")
    )
    torch.testing.assert_close(ours, theirs, atol=0.01, rtol=0)


def test_a_student_that_was_learning_an_embedding_resumes_with_its_linear_map(cli, stored, monkeypatch):
    saved, found = torch.load("stopped_with_external/student/checkpoint.ckpt")["state_dict"], []

    def note(student, _):
        found.append(student.losses["embedding"].linear_maps["external"].weight.detach().cpu().clone())

    before_each_step(monkeypatch, note)
    assert "Resuming" in cli("run", "--out", "stopped_with_external", *DATA).err
    assert torch.equal(found[0], saved["learner.embedding_map.weight"]) and len(found) < 60


def test_a_setting_that_an_artifact_lacks_is_a_change(cli, stored):
    made = manifest(stored / "finished" / "student")
    del made["settings"]["meta_distiller.beta"]
    (stored / "finished" / "student" / "manifest.json").write_text(json.dumps(made))
    assert "beta was unknown and is now 0.5" in cli("run", "--out", "finished", *DATA, status=1).err


def test_a_stored_run_serves_reuse(cli, stored):
    before = snapshot(stored / "finished")
    cli("run", "--reuse", "finished", "--out", "next", *DATA)
    assert snapshot(stored / "finished") == before and not (stored / "next" / "teachers").exists()
    assert_answers_as_released(cli, "next", tolerance=0.05)


@pytest.mark.parametrize("run", ["finished", "stopped"])
def test_a_setting_that_it_never_knew_counts_as_changed(cli, run):
    assert (
        "data.warp was 0.0 and is now 0.2" in cli("run", "--out", run, *DATA, "--data.warp", 0.2, status=1).err
    )


def test_its_config_starts_a_new_run_with_its_framing_and_todays_splits(cli, stored):
    printed = cli("run", "--config", "finished/config.yaml", "--out", "new", "--meta_distiller.steps", 2)
    assert "near-copies of 4" in printed.err
    assert manifest(stored / "new" / "student")["preprocessing"]["framing"] == "centre"
