"""Runs that learn from soft labels, an embedding and unlabelled images, beside their baseline."""

import html
import json
import re
import shutil

import pytest
import safetensors.torch
import timm
import torch

from fewdistill.runs.summary import gain_in_words
from fewdistill_core.sources.weighing import Weighing, weigh
from lightning_modules import MetaDistiller
from support.commands import TINY, manifest, weights
from support.pictures import class_folders

EXTERNAL = ("--external", "small_resnet", "--meta_distiller.external_pretrained", "false")
OUTPUTS = ("--meta_distiller.soft_labels", 1, "--meta_distiller.embedding", 1, "--meta_distiller.weigh_sources")
ONCE = ("--meta_distiller.external_once", "--meta_distiller.gamma", 0)


@pytest.fixture
def unlabelled(tmp_path):
    return class_folders(tmp_path / "extra", first=50)


@pytest.mark.parametrize(
    "mode",
    [
        (*ONCE, "--meta_distiller.views", 2, "--trainer.precision", "bf16-mixed"),
        ("--meta_distiller.views", 2, "--meta_distiller.gamma", 0),
        ("--meta_distiller.hypergradient", "exact", "--trainer.precision", "64-true"),
    ],
)
def test_soft_labels_of_unlabelled_images_name_their_true_class(
    cli, run_copy, tmp_path, unlabelled, mode, monkeypatch
):
    hits, outputs_of = [], MetaDistiller.source_outputs

    def checked(self, name, batch):
        outputs = outputs_of(self, name, batch)
        if name == "external":
            colour = 2 - batch.images.mean((2, 3)).argmax(1)  # blue, green, red
            hits.extend((outputs.logits.argmax(1) == colour)[batch.labels < 0].tolist())
        return outputs

    monkeypatch.setattr(MetaDistiller, "source_outputs", checked)
    out = tmp_path / "run"
    cli("run", "--reuse", run_copy, "--out", out, "--unlabelled", unlabelled, *EXTERNAL, *OUTPUTS, *mode)
    assert len(hits) == 48 and sum(hits) > 43
    student = manifest(out / "student")
    assert student["unlabelled_images"] == 30 and student["sources"]["external"]["trust"] == 1
    assert {"soft_label_loss", "embedding_loss"} < set(
        json.loads((out / "student/history.json").read_text())["rows"][0]
    )


def test_an_untrusted_source_leaves_the_student_as_if_it_were_absent(cli, run_copy, tmp_path, monkeypatch):
    only_teachers = Weighing({"merged": 1, "external": 0}, {"merged": 1, "external": 0})
    monkeypatch.setattr("fewdistill_core.meta.guidance.weigh", lambda *_: only_teachers)
    flags = ("run", "--reuse", run_copy, "--meta_distiller.hypergradient", "off", "--meta_distiller.beta", 0)
    cli(*flags, "--out", tmp_path / "with", *EXTERNAL, *OUTPUTS)
    cli(*flags, "--out", tmp_path / "without", "--meta_distiller.soft_labels", 1)
    torch.testing.assert_close(
        *(safetensors.torch.load(weights(tmp_path / name)) for name in ("with", "without"))
    )


def test_untrusted_teachers_are_never_run(cli, run_copy, tmp_path, monkeypatch):
    shares = {"merged": 0, "external": 1}
    only_external = Weighing(shares, shares, accuracy={"merged": 0.412, "external": 0.987})
    monkeypatch.setattr("fewdistill_core.meta.guidance.weigh", lambda *_: only_external)
    asked, outputs_of = set(), MetaDistiller.source_outputs
    monkeypatch.setattr(
        MetaDistiller,
        "source_outputs",
        lambda self, name, batch: asked.add(name) or outputs_of(self, name, batch),
    )
    cli("run", "--reuse", run_copy, "--out", tmp_path / "b", *EXTERNAL, *OUTPUTS, *ONCE, "--report")
    assert asked == {"external"}
    text = " ".join(re.sub("<[^>]+>", " ", (tmp_path / "b/report.html").read_text()).split())
    assert "teachers 41.2% left out external network 98.7% 1.00" in text


def test_retired_teachers_are_no_longer_run_and_the_report_says_so(cli, run_copy, tmp_path, monkeypatch):
    retire, trust, taught = True, (0.25, 1), 3
    shares = dict(zip(("merged", "external"), trust, strict=True))
    both = Weighing(shares, shares, accuracy={"merged": 0.5, "external": 0.9})
    monkeypatch.setattr(
        "fewdistill_core.meta.guidance.weigh",
        lambda held_out, *labels: both if len(held_out) == 2 else weigh(held_out, *labels),
    )
    steps, outputs_of = {"merged": [], "external": []}, MetaDistiller.source_outputs
    monkeypatch.setattr(
        MetaDistiller,
        "source_outputs",
        lambda self, name, batch: steps[name].append(self.global_step) or outputs_of(self, name, batch),
    )
    flags = ("--meta_distiller.retire_teachers", retire, "--trainer.log_every_n_steps", 1, "--report")
    cli("run", "--reuse", run_copy, "--out", tmp_path / "b", *EXTERNAL, *OUTPUTS, *flags)
    assert steps == {"merged": list(range(taught)), "external": list(range(12))}
    rows = [
        row for row in json.loads((tmp_path / "b/student/history.json").read_text())["rows"] if "loss" in row
    ]
    assert [row["merged_loss"] > 0 for row in rows] == [step < taught for step in range(12)]
    assert len({row["lambda_external_1_1"] for row in rows[3:]}) > 1  # the other meta-networks still run
    sources = manifest(tmp_path / "b/student")["sources"]
    assert sources["merged"]["trust"] == trust[0]
    assert {name: 12 * own["share_of_steps"] for name, own in sources.items()} == {
        name: len(own) for name, own in steps.items()
    }
    report = (tmp_path / "b/report.html").read_text()
    assert re.findall("retired after (.*) of the steps", report) == ["25.0%"]


def test_other_unlabelled_images_are_refused_and_spare_the_teachers(cli, run_copy, unlabelled):
    error = cli("run", "--out", run_copy, "--unlabelled", unlabelled, status=1).err
    assert "merger does not fit" in error and "other unlabelled images" in error
    before = weights(run_copy, "merger")
    for stage in ("merger", "student"):
        shutil.rmtree(run_copy / stage)
    assert (
        "finished: teachers/00, teachers/01." in cli("run", "--out", run_copy, "--unlabelled", unlabelled).err
    )
    assert weights(run_copy, "merger") != before


def test_a_student_can_start_from_the_mean_of_like_teachers(cli, run_copy, tmp_path):
    flags = ("run", "--reuse", run_copy, "--out", tmp_path / "b", "--meta_distiller.start_from_teachers")
    assert "the student's backbone" in cli(*flags, "--meta_distiller.backbone_args", "{width: 8}", status=1).err
    cli(*flags, "--meta_distiller.lr", 1e-12)
    first, second, student = (
        safetensors.torch.load(weights(*place))["fc.weight"]
        for place in [(run_copy, "teachers/00"), (run_copy, "teachers/01"), (tmp_path / "b",)]
    )
    torch.testing.assert_close(student, (first + second) / 2)


def test_an_external_folder_is_found_from_elsewhere_and_stays_out_of_the_artifact(
    cli, colours, tmp_path, monkeypatch
):
    timm.models._hub.save_for_hf(
        timm.create_model("test_resnet"), str(tmp_path / "net"), safe_serialization=True
    )
    monkeypatch.chdir(tmp_path)
    cli(
        "fit", "--config", "configs/teacher.yaml", "--data", colours, "--out", "run", *TINY, "--external", "net"
    )
    monkeypatch.chdir(tmp_path / "run")
    cli("run", "--out", ".")
    assert manifest(tmp_path / "run/student")["settings"]["meta_distiller.external"] == "net"


def test_the_baseline_is_the_student_on_the_labels_alone(cli, run_copy, tmp_path):
    done = cli("run", "--out", run_copy, "--baseline", "--report")
    cli(
        "run",
        "--reuse",
        run_copy,
        "--out",
        tmp_path / "alone",
        "--meta_distiller.beta",
        0,
        "--baseline",
        "false",
    )
    assert weights(run_copy / "baseline") == weights(tmp_path / "alone") != weights(run_copy)
    metrics = json.loads((run_copy / "metrics.json").read_text())
    gain = metrics["student"]["test_accuracy"] - metrics["baseline"]["test_accuracy"]
    assert metrics["baseline"]["gain"] == pytest.approx(gain, abs=1e-6)
    assert gain_in_words(metrics["baseline"]) in done.out
    assert gain_in_words(metrics["baseline"]) in html.unescape((run_copy / "report.html").read_text())


@pytest.mark.parametrize(
    ("gain", "low", "words"), [(0.05, 0.01, "+9.0)."), (0.01, -0.02, "may be chance"), (0, -0.02, "No gain")]
)
def test_the_verdict_is_plain(gain, low, words):
    assert words in gain_in_words(
        {"name": "fine-tuning", "verdict": "usable", "gain": gain, "gain_interval": [low, 0.09]}
    )
