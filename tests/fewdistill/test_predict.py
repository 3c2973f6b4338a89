import csv
import io
import itertools
import shutil

import pytest
import torch

import fewdistill
from fewdistill_core.artifacts import PREDICTIONS, Artifact
from fewdistill_core.scores import fit_temperature
from support.commands import TINY, finish, start
from support.pictures import class_folders, picture, save


def table(text):
    return list(csv.reader(io.StringIO(text)))


def test_a_tree_is_listed_with_the_top_classes(cli, finished, colours):
    header, *rows = table(cli("predict", "--model", finished, "--images", colours, "--top_k", 9).out)
    assert header == [
        "path",
        "label",
        "confidence",
        "label_2",
        "confidence_2",
        "label_3",
        "confidence_3",
        "familiar",
    ]
    assert sorted(row[0] for row in rows) == sorted(map(str, colours.rglob("*.png")))
    for row in rows:
        confidences = list(map(float, row[2::2]))
        assert confidences == sorted(confidences, reverse=True)
        assert sum(confidences) == pytest.approx(1, abs=1e-3)


def test_prediction_repeats_the_runs_own_logits_at_the_fitted_temperature(cli, tmp_path):
    class_folders(tmp_path / "data" / "train")
    validation = class_folders(tmp_path / "data" / "val", first=20)
    flags = ("--data.centre_crop", 0.75, "--trainer.accelerator", "cpu")  # a GPU rounds differently
    cli("run", "--data", tmp_path / "data", "--out", tmp_path / "run", *TINY, *flags)
    saved = Artifact.open(tmp_path / "run" / "student", "student").tensors(PREDICTIONS)
    temperature = fit_temperature(saved["val_logits"], saved["val_labels"])
    assert temperature != 1
    found = [
        prediction.confidence for prediction in fewdistill.load_student(tmp_path / "run").predict(validation)
    ]
    expected = (saved["val_logits"] / temperature).softmax(1).amax(1)
    torch.testing.assert_close(torch.tensor(sorted(found)), expected.sort().values)


def test_the_students_folder_alone_predicts_offline_and_without_lightning(finished, colours, tmp_path):
    model = shutil.copytree(finished / "student", tmp_path / "model")
    environment = {"PYTHONPROFILEIMPORTTIME": "1", "HF_HUB_OFFLINE": "1"}
    output = finish(start("predict", "--model", model, "--images", colours / "red", environment=environment))
    imported = {line.rpartition("|")[2].strip() for line in output.splitlines()}
    assert "torch" in imported and "path,label,confidence,familiar" in imported
    assert not imported & {"pytorch_lightning", "lightning_fabric"}


def test_a_deployed_student_has_pytorchs_own_convolutions(finished):
    modules = fewdistill.load_student(finished).modules()
    assert {type(module) for module in modules if isinstance(module, torch.nn.Conv2d)} == {torch.nn.Conv2d}


def test_names_stay_text_in_a_spreadsheet(cli, tmp_path, monkeypatch):
    class_folders(tmp_path / "data", {"red": 3, "blue": 3})
    (tmp_path / "data" / "red").rename(tmp_path / "data" / '=1+1,"猫"')
    cli("run", "--data", tmp_path / "data", "--out", tmp_path / "run", *TINY)
    monkeypatch.chdir(tmp_path)
    save(picture("red", 0), tmp_path / "@x.png")
    row = table(cli("predict", "--model", "run", "--images", "@x.png", "--top_k", 2).out)[1]
    assert (row[0], set(row[1:-1:2])) == ("'@x.png", {'\'=1+1,"猫"', "blue"})


def test_unreadable_files_are_named_and_the_rest_classified(cli, finished, tmp_path):
    save(picture("red", 0), tmp_path / "good.png")
    (tmp_path / "bad.jpg").write_text("no picture")
    failed = cli("predict", "--model", finished, "--images", tmp_path, status=1)
    assert "bad.jpg" in failed.err and "good.png" in failed.out
    assert cli("predict", "--model", finished, "--images", tmp_path, "--skip_unreadable").out == failed.out


def test_missing_paths_are_named(cli, finished, colours, tmp_path):
    assert "no file or folder" in cli("predict", "--model", finished, "--images", "absent", status=1).err
    assert "no finished student" in cli("predict", "--model", tmp_path, "--images", colours, status=1).err
    assert "no images in" in cli("predict", "--model", finished, "--images", tmp_path, status=1).err


def test_an_endless_stream_of_images_gives_predictions(finished, colours):
    student = fewdistill.load_student(finished)
    first = next(student.predict(itertools.repeat(picture("red", 0))))
    assert first.confidence == pytest.approx(next(student.predict(colours / "red" / "red0.png")).confidence)


def test_files_that_are_not_taken_for_images_are_counted(cli, finished, tmp_path):
    class_folders(tmp_path, {"red": 3})
    (tmp_path / "red" / "red0.png").rename(tmp_path / "red" / "bare")
    printed = cli("predict", "--model", finished, "--images", tmp_path)
    assert len(table(printed.out)) == 3
    assert f"left out: 1, such as {tmp_path / 'red' / 'bare'}" in printed.err
