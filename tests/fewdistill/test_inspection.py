"""Inspection from a folder of good parts to a deployed threshold, on parts under a fixed camera."""

import csv
import io
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image, ImageEnhance

import fewdistill
from fewdistill.cli import main
from fewdistill.estimator.inputs import on_patches
from support.commands import REPOSITORY, manifest
from support.pictures import part, part_folders, save

pytestmark = pytest.mark.slow

QUICK = ("--student", "mobilenetv3_large_100", "--image_size", "[128, 208]", "--trainer.accelerator", "cpu")
BARE = ("--onnx", "false", "--report", "false")


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """Laid out as one of MVTec's products is."""
    counts = {"train/good": 24, "test/good": 12, "test/scratch": 8, "test/stain": 8}
    return part_folders(tmp_path_factory.mktemp("parts"), counts)


@pytest.fixture(scope="module")
def run(parts, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    assert main(["run", "--data", str(parts), "--out", str(out), *QUICK]) == 0
    return out


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_good_images_alone_make_an_inspector_and_no_part_is_taken_for_a_copy(run):
    student, metrics = manifest(run / "student"), json.loads((run / "metrics.json").read_text())
    assert student["task"] == "inspection" and student["classes"] == ["good", "defective"]
    assert student["images"] == {"train": 24, "val": 0, "test": 28, "cross_validated": 24}
    test = metrics["figures"]["test"]
    assert metrics["verdict"] == "usable" and test["auroc"] > 0.98
    assert test["defects_missed"][0] < 0.1 and test["good_rejected"][0] < 0.2
    page = (run / "report.html").read_text()
    assert "of 16 defects are missed" in page and "The good parts with the highest scores" in page
    assert "for 5% false alarms" in page and "Caught defects" in page and ">stain</td><td>8<" in page


def test_predict_ends_with_the_score_and_its_heat_peaks_on_the_defect(cli, run, parts, tmp_path):
    light, full = (
        rows_of(cli("predict", "--model", run, "--images", parts / "test", *flags).out)
        for flags in ((), ("--heat_maps", tmp_path))
    )
    assert list(light[0]) == ["path", "label", "confidence", "familiar", "score"]
    scores = [float(row["score"]) for row in light]
    assert scores == pytest.approx([float(row["score"]) for row in full], abs=0.01, rel=1e-3)
    threshold = fewdistill.load_student(run).threshold
    assert [row["label"] for row in light] == ["defective" if score > threshold else "good" for score in scores]
    for file in tmp_path.glob("stain/*.png"):
        heat = np.asarray(Image.open(file).convert("L").resize((224, 134)))
        assert Image.open(file).size == (448, 269)
        assert (
            np.hypot(
                *np.subtract(
                    np.unravel_index(heat.argmax(), heat.shape)[::-1],
                    np.subtract(part(int(file.stem))[1], (8, 5)),
                )
            )
            < 20
        )


def test_the_drift_of_a_line_passes_and_a_frame_without_a_sound_part_does_not(run):
    student, good = fewdistill.load_student(run), [part(number)[0] for number in range(400, 412)]

    def rejected(change):
        return sum(each.label != "good" for each in student.predict(map(change, good)))

    usual = rejected(lambda image: image)
    assert rejected(lambda image: ImageEnhance.Brightness(image).enhance(0.9)) <= usual + 2
    assert (
        rejected(lambda image: image.rotate(1, Image.BILINEAR, translate=(7, 0), fillcolor=(40, 40, 45)))
        <= usual + 2
    )
    assert rejected(lambda image: image.rotate(0, translate=(50, 0), fillcolor=(40, 40, 45))) == 12
    assert rejected(lambda image: Image.fromarray((np.array(image) * [1, 0.8, 0.6]).astype(np.uint8))) == 12
    assert rejected(lambda image: Image.new("RGB", image.size, "grey")) == 12


def test_a_mask_and_its_box_hold_the_defect(cli, run, parts, tmp_path):
    printed = cli("predict", "--model", run, "--images", parts / "test", "--masks", tmp_path)
    assert "may have changed" in printed.err
    for row in rows_of(printed.out):
        path = Path(row["path"])
        assert (mask := tmp_path / path.parent.name / path.name).exists() == (row["label"] != "good")
        if path.parent.name == "stain":
            box = tuple(int(row[side]) for side in ("left", "top", "right", "bottom"))
            assert Image.open(mask).size == (240, 144) and Image.open(mask).getbbox() == box
            assert Image.open(mask).getpixel(part(int(path.stem))[1]) and box[2] - box[0] < 70


def test_every_command_moves_the_threshold_alike(cli, run, parts, tmp_path):
    flags, out = ("--model", run, "--false_alarms", 0.5), tmp_path / "moved.onnx"
    for number, file in enumerate(sorted(parts.glob("test/good/*"))):  # the further moved, the higher its score
        moved = np.roll(Image.open(file), number * Image.open(file).width // 100, 1)
        save(Image.fromarray(moved), tmp_path / "parts/good" / file.name)
    rows = rows_of(cli("predict", *flags, "--images", tmp_path / "parts").out)
    cli("export", *flags, "--out", out, "--anomaly_map", "--any_size")
    session = onnxruntime.InferenceSession(out)
    threshold = json.loads(session.get_modelmeta().custom_metadata_map["threshold"])
    assert threshold < fewdistill.load_student(run).threshold and len({row["label"] for row in rows}) == 2
    for row in rows:
        probabilities, score, places = session.run(None, {"images": np.array(Image.open(row["path"]))[None]})
        assert (row["label"] != "good") == (score[0] > threshold) and places.shape == (1, 8, 13)
        assert probabilities.max() == pytest.approx(float(row["confidence"]), abs=0.02)
    figures = json.loads(cli("evaluate", *flags, "--data", tmp_path / "parts", "--json").out)
    assert figures["good_rejected"][0] == pytest.approx(np.mean([row["label"] != "good" for row in rows]))


def test_evaluate_counts_every_other_label_as_a_defect_and_leaves_out_only_what_it_learnt(cli, run, parts):
    figures = json.loads(cli("evaluate", "--model", run, "--data", parts, "--json").out)
    assert figures["images"] == 28 and len(figures["trained_on"]) == 24
    assert figures["auroc"] == pytest.approx(
        json.loads((run / "metrics.json").read_text())["figures"]["test"]["auroc"]
    )
    assert re.search(r"defects missed .* of 16; 95% interval", str(fewdistill.Evaluation(figures)))


def test_the_manuals_exported_threshold_decides_as_predict_does(cli, run, parts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prepare, example = (
        re.findall(r"```python\n(.*?)```", (REPOSITORY / f"docs/{page}.md").read_text(), re.DOTALL)[number]
        for page, number in (("deploying", 1), ("inspecting", 0))
    )
    cli("export", "--model", run, "--out", "inspector.onnx")
    assert "never learnt from" in cli("export", "--model", run, "--int8", "--out", "int8.onnx").out
    assert "export as onnx" in cli("export", "--model", run, "--format", "timm", "--out", "timm", status=1).err
    student, files = fewdistill.load_student(run), sorted(parts.glob("test/*/*"))[::7]
    for prediction in student.predict(files):
        exec(prepare + example.replace("new_parts/001.jpg", str(prediction.path)), names := {})
        assert names["score"][0] == pytest.approx(prediction.score, abs=0.01, rel=1e-3)
        assert names["is_defective"] == (prediction.label != "good")
    if python := os.environ.get("FEWDISTILL_TEST_RUNTIMES"):
        np.save(
            "images.npy",
            np.stack([student.pixels(file) for file in files]).transpose(0, 3, 1, 2) / np.float32(255),
        )
        printed = subprocess.check_output(
            [python, REPOSITORY / "tests/support/other_runtimes.py", "images.npy", "inspector.onnx"]
        )
        expected = [dict(each.top)["good"] for each in student.predict(files, 2)]
        for probabilities in json.loads(printed)["inspector.onnx"].values():
            assert np.array(probabilities)[:, 0] == pytest.approx(expected, abs=0.01)


def test_suggested_defects_teach_the_next_model_their_name(cli, run, tmp_path):
    more = part_folders(tmp_path / "more", {"good": 10, "scratch": 5}, 100)
    picks = fewdistill.suggest(run, more, 5)
    assert {pick.path.parent.name for pick in picks} == {"scratch"}
    (labels := tmp_path / "labels.csv").write_text(
        "path,label\n" + "".join(f"{p.path},scratch\n" for p in picks)
    )
    flags = ("--from", run, "--labels", labels, "--out", tmp_path / "next", "--catch", 0.95, *BARE)
    summary = cli("run", *flags).out
    assert "5 defective images are too few for a catch of 95%" in summary and "Old against new" in summary
    cli("run", "--reuse", tmp_path / "next", "--out", tmp_path / "strict", "--false_alarms", 0.05)
    student = fewdistill.load_student(tmp_path / "strict")
    assert student.classes == ["good", "scratch", "defective"]
    scratched, stained = (
        student.predict([part(n, kind)[0] for n in range(200, 208)]) for kind in ("scratch", "stain")
    )
    assert sum(each.label == "scratch" for each in scratched) >= 7
    assert all(each.label != "good" for each in stained)


def test_audit_finds_a_defect_among_the_good_parts(parts, tmp_path, monkeypatch):
    monkeypatch.setattr("fewdistill.estimator.inputs.on_patches", lambda: on_patches()[-1:])  # the quickest
    hidden = save(
        part(300, "stain")[0], Path(shutil.copytree(parts / "train", tmp_path / "all")) / "good" / "x.png"
    )
    first = fewdistill.audit(tmp_path / "all")[0]
    assert (first.path, first.guess) == (str(hidden), "defective")


def test_the_stage_runs_alone_and_says_that_the_catch_is_unmeasured(cli, parts, tmp_path):
    flags = (
        "--config",
        "configs/meta_distiller.yaml",
        "--data",
        parts / "train",
        "--out",
        tmp_path,
        *QUICK,
        *BARE,
    )
    summary = cli("fit", *flags, "--model.steps", 5).out
    assert "Verdict: doubtful" in summary and "the catch is unmeasured" in summary
    assert manifest(tmp_path / "student")["images"]["train"] == 24
    assert "already finished" in cli("fit", *flags, "--model.steps", 5).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--good", "god"), "Did you mean good?"),
        (("--catch", 0.9), "--catch needs defective training images"),
        (("--false_alarms", 5), "such as 0.05"),
        (("--good", "good", "--recipe", "quick"), "--good needs the default recipe"),
        (("--per_class", 3), "needs 5 or more good training images"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(cli, parts, tmp_path, flags, message):
    assert message in cli("run", "--data", parts, "--out", tmp_path / "run", *QUICK, *flags, status=1).err
    assert not (tmp_path / "run").exists()


def test_a_budget_counts_all_that_an_inspector_ships(run):
    listed = min(row.mb for row in on_patches() if row.name.startswith("mobilenetv3_large_100"))
    assert 0.85 * listed < (run / "student" / "student.onnx").stat().st_size / 1e6 <= listed
