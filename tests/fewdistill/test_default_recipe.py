"""The default recipe from end to end, on small images."""

import json
import os
import re
import shutil

import pytest
import timm
import torch
import yaml

import fewdistill
from fewdistill.cli import main
from fewdistill.runs.folder import Run
from fewdistill.runs.options import options_of
from fewdistill.settings.flags import parse_flags
from fewdistill.settings.overrides import CONFIGS
from fewdistill_core.artifacts import PREDICTIONS, Artifact
from fewdistill_core.features.embeddings import Embeddings
from fewdistill_core.files import write_json
from fewdistill_core.fitting.head import share_of_training
from fewdistill_core.fitting.probe import fit_probe
from support.commands import manifest, weights
from support.pictures import COLOURS, class_folders

pytestmark = pytest.mark.slow
SHORT = (
    *("--teachers", 4, "--image_size", 64, "--meta_distiller.external_size", 42, "--data.val_share", 0.25),
    *("--meta_distiller.steps", 12, "--meta_distiller.remixes", 30, "--student", "mobilenetv3_large_100"),
    *("--trainer.precision", "32-true", "--trainer.accelerator", "cpu", "--data.test_share", 0.2),
    *("--onnx", "false", "--baseline", "true"),
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("default")
    data = class_folders(root / "data", dict.fromkeys(("red", "green", "blue"), 16))
    assert main([str(word) for word in ("run", "--data", data, "--out", root / "run", *SHORT)]) == 0
    return root / "run"


def test_it_learns_and_opens_with_the_models_by_accuracy_latency_and_size(run):
    metrics = json.loads((run / "metrics.json").read_text())
    rows = {row["name"]: row for row in metrics["options"]["rows"]}
    student = rows["student: mobilenetv3_large_100, 64 px"]
    assert student["accuracy"] == metrics["student"]["test_accuracy"] > 0.85 and 15 < student["mb"] < 19
    (dinov2,) = (row for name, row in rows.items() if name.startswith("facebook/dinov2-small, 42 px, frozen"))
    assert dinov2["ms"] > student["ms"] == rows["the same, frozen"]["ms"]
    assert "the same by fine-tuning" in rows and metrics["options"]["advice"].count(".") == 1
    page = (run / "report.html").read_text()
    assert "all from a shipped table" in page  # as the run keeps no ONNX file
    assert page.index("Accuracy against latency") < page.index("Classes, the worst") < page.index("<h2>Losses")
    assert yaml.safe_load((run / "config.yaml").read_text())["plan"]["candidates"][0]["held_out"] > 0.85


@pytest.mark.parametrize(("tried_classes", "shown"), [(3, 0.99), (2, None)])
def test_a_candidates_accuracy_is_shown_only_if_it_was_tried_on_every_class(
    run, monkeypatch, tried_classes, shown
):
    monkeypatch.setattr("fewdistill.runs.options.TRIED_CLASSES", tried_classes)
    choice = (stored := Run.stored(run)).settings["plan"]["candidates"]
    choice.append(choice[0] | {"name": "mobilenetv4_conv_small", "held_out": 0.99})
    assert options_of(stored, "test", None, "usable")["rows"][-1]["held_out"] == shown


@pytest.mark.parametrize(
    ("ours", "dinov2", "verdict", "advice"),
    [
        (0.989, 1, "usable", r"Use the student\."),
        (0.8, 0.5, "usable", r"Use the student\."),
        (
            0.8,
            0.9,
            "usable",
            r"Use the student\. Frozen, .* is 10 points ahead of it on your .* was tuned; --max_ms \d+ .*",
        ),
        (0.3, 0.4, "guessing", r"Do not use the student, which is guessing\."),
    ],
)
def test_the_advice_follows_the_runs_own_figures(run, tmp_path, ours, dinov2, verdict, advice):
    copy = shutil.copytree(run, tmp_path / "copy", copy_function=os.link)
    embeddings, student = manifest(copy / "embeddings"), manifest(copy / "student")
    embeddings["networks"][0]["metrics"]["held_out_balanced_accuracy"] = dinov2
    student["metrics"]["cross_validated_balanced_accuracy"] = ours
    write_json(copy / "embeddings/manifest.json", embeddings)
    write_json(copy / "student/manifest.json", student)
    assert re.fullmatch(advice, options_of(Run.stored(copy), "test", None, verdict)["advice"])


def test_teachers_are_heads_on_two_kinds_of_network_and_fit_their_own_bags(run):
    names = [manifest(run / "teachers" / f"0{bag}")["architecture"]["name"] for bag in range(4)]
    assert names == ["facebook/dinov2-small", "mobilenetv3_large_100"] * 2
    assert (
        len(weights(run, "teachers/00")) < 100_000 and manifest(run / "merger")["architecture"]["teachers"] == 2
    )
    saved = Artifact.open(run / "teachers" / "03", "teacher").tensors(PREDICTIONS)
    embeddings, (rows, counts) = Embeddings.open(run / "embeddings", 1), saved["bag"].unique(return_counts=True)
    vectors = embeddings.vectors[: len(saved["train_labels"])].float()
    depths = int(Artifact.open(run / "embeddings", "embeddings").tensors()["1.depths"])
    probe = fit_probe(
        vectors[rows], saved["train_labels"][rows], 3, embeddings.widths, None, counts, depths
    ).probe
    torch.testing.assert_close(saved["train_logits"], probe(vectors), atol=0.1, rtol=0.05)


def test_each_stage_runs_alone_and_gives_the_same(cli, run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    for stage in ("teachers/03", "merger", "student", "cache"):
        shutil.rmtree(copy / stage)
    cli("fit", "--config", "configs/teacher.yaml", "--out", copy, "--bag", 3)
    cli("fit", "--config", "configs/merger.yaml", "--out", copy)
    cli("fit", "--config", "configs/meta_distiller.yaml", "--out", copy, "--report", "false")
    assert weights(copy) == weights(run)
    validated = cli("validate", "--config", "configs/teacher.yaml", "--out", copy, "--bag", 3)
    assert "teacher/oob_accuracy" in validated.out


def test_frozen_layers_that_do_not_fit_the_disk_budget_run_live_to_the_same_end(cli, run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy", ignore=shutil.ignore_patterns("cache"))
    flags = ("--meta_distiller.cache_gb", 0, "--baseline", "false", "--report", "false")
    assert "0 of 1 views fit" in cli("run", "--reuse", copy, "--out", tmp_path / "live", *flags).err
    ours, theirs = (
        Artifact.open(own / "student", "student").tensors(PREDICTIONS)["test_logits"]
        for own in (run, tmp_path / "live")
    )
    assert (ours - theirs).norm() < 0.05 * ours.norm()


def test_timm_gets_a_plain_head_and_is_told_its_cost(cli, run, tmp_path):
    printed = cli("export", "--model", run, "--format", "timm", "--out", tmp_path).out
    assert re.search(r"48 get `predict`'s label.*\n.*plainer head, which gets \d+\.\d% ", printed)
    model = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    network, images = fewdistill.load_student(run).network, torch.rand(2, 3, 64, 64)
    expected = network.head.plain_logits(network(images).embedding)
    torch.testing.assert_close(model(network.normalised(images)), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["meta_distiller", "teacher"])
def test_the_shipped_sweeps_settings_run_on_it(cli, run, tmp_path, name):
    sweep = yaml.safe_load((CONFIGS / "sweeps" / f"{name}.yaml").read_text())
    values = {key: own.get("max") or min(own["values"]) for key, own in sweep["parameters"].items()}
    (tmp_path / "args.json").write_text(json.dumps(values | {"meta_distiller.steps": 3, "report": False}))
    cli(
        "fit",
        "--config",
        f"configs/{name}.yaml",
        "--config",
        tmp_path / "args.json",
        "--reuse",
        run,
        "--out",
        tmp_path / "trial",
    )
    stage, metric = sweep["metric"]["name"].split("/")
    assert manifest(tmp_path / "trial" / {"teacher": "teachers/00"}.get(stage, stage))["metrics"][metric] > 0.6
    assert not (tmp_path / "trial" / "embeddings").exists()


def test_a_budget_cannot_change_a_run_that_has_chosen(cli, run):
    assert "has chosen its student" in cli("run", "--out", run, "--max_ms", 5, status=1).err


def test_where_the_probe_is_faultless_nothing_else_is_trained(cli, tmp_path):
    data = class_folders(tmp_path / "data", {"red": 35, "blue": 35})
    flags = ("--image_size", 64, "--report", "false", "--onnx", "false")
    printed = cli("run", "--data", data, "--out", tmp_path / "run", *flags)
    assert (
        "leaves little to gain" in printed.err
        and manifest(tmp_path / "run/student")["metrics"]["cross_validated_accuracy"] == 1
    )
    assert not any((tmp_path / "run" / name).exists() for name in ("embeddings", "teachers", "baseline"))


@pytest.mark.parametrize(("pile", "used"), [(6, 18), (2, 0)])
def test_dinov2_as_the_student_learns_from_a_pile_that_its_baseline_never_sees(cli, tmp_path, pile, used):
    class_folders(tmp_path / "data/train", dict.fromkeys(COLOURS, 5))
    class_folders(tmp_path / "data/test", first=100)
    unlabelled = class_folders(tmp_path / "pile", dict.fromkeys(COLOURS, pile), first=200)
    flags = ("--student", "vit_small_patch14_dinov2", "--image_size", 42, "--unlabelled", unlabelled)
    outputs = ("--baseline", "true", "--report", "false", "--onnx", "false")
    cli("run", "--data", tmp_path / "data", "--out", tmp_path / "run", *flags, *outputs)
    ours, theirs = (manifest(tmp_path / "run" / own) for own in ("student", "baseline/student"))
    assert (ours["unlabelled_images"], theirs["unlabelled_images"]) == (used, 0)
    assert ours["metrics"]["test_accuracy"] > 0.9 and not (tmp_path / "run/embeddings").exists()


def test_on_real_images_ten_labels_per_class_clear_a_floor(cli, real_data, tmp_path):
    for split, count in {"train": 10, "test": 20}.items():
        for folder in sorted((real_data / "eurosat" / split).iterdir()):
            (copy := tmp_path / "data" / split / folder.name).mkdir(parents=True)
            for file in sorted(folder.iterdir())[:count]:
                shutil.copy(file, copy)
    flags = ("--student", "mobilenetv3_large_100", "--image_size", 64, "--meta_distiller.external_size", 56)
    flags += ("--meta_distiller.steps", 30, "--meta_distiller.remixes", 100)
    outputs = ("--baseline", "false", "--report", "false", "--onnx", "false")
    cli("run", "--data", tmp_path / "data", "--out", tmp_path / "run", *flags, *outputs)
    student = manifest(tmp_path / "run/student")
    test, held_out = (student["metrics"][f"{split}_accuracy"] for split in ("test", "cross_validated"))
    assert test > 0.7 and held_out == pytest.approx(test, abs=0.12) and student["verdict"] == "usable"


def test_a_rare_class_is_not_learnt_by_heart(cli, tmp_path):
    class_folders(tmp_path / "data/train", {"red": 35, "blue": 5})
    class_folders(tmp_path / "data/test", {"red": 10, "blue": 10}, first=100)
    flags = (*SHORT[:6], *SHORT[8:], "--unlabelled", class_folders(tmp_path / "pile", {"red": 9}, first=200))
    cli("run", "--data", tmp_path / "data", "--out", tmp_path / "run", *flags, "--report", "false")
    student = fewdistill.load_student(tmp_path / "run")
    assert manifest(tmp_path / "run/student")["metrics"]["test_balanced_accuracy"] == 1
    published = timm.create_model("mobilenetv3_large_100", pretrained=True).conv_head.weight
    assert any(torch.equal(published, own) for own in student.network.state_dict().values())


@pytest.mark.parametrize(
    ("sizes", "share"), [([5, 5], 1), ([20, 100], 0.6), ([8, 240], 0), ([5] + [100] * 49, 0.924)]
)
def test_less_of_the_training_is_kept_as_classes_grow_uneven(sizes, share):
    assert share_of_training(torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))) == pytest.approx(
        share
    )


def test_a_class_of_one_image_does_not_count_against_frozen_networks(tmp_path):
    class_folders(tmp_path / "data/train", {"red": 9, "blue": 1})
    class_folders(tmp_path / "data/test", {"red": 10, "blue": 10}, first=100)
    flags = ["--data", str(tmp_path / "data"), "--image_size", "64", "--student", "mobilenetv3_large_100"]
    assert Run.resolve(tmp_path / "run", parse_flags(flags)).settings["meta_distiller"]["start_from_probe"]
