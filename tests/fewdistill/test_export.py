import json
import shutil
from pathlib import Path

import onnx
import onnxruntime
import pytest
import timm
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

import fewdistill
from fewdistill_core.deploy.agreement import TOLERANCE
from support.commands import REPOSITORY, TINY, VERSION_ONE, snapshot


@pytest.fixture
def photo(colours):
    return Image.open(colours / "red" / "red0.png")


def confidences(run, photo):
    return dict(next(fewdistill.load_student(run).predict(photo, top_k=3)).top)


def test_onnx_is_one_file_with_a_dynamic_batch_normalisation_and_classes(cli, finished, photo, tmp_path):
    cli("export", "--model", finished, "--format", "onnx", "--out", tmp_path / "model.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]
    assert bytes(REPOSITORY) not in (tmp_path / "model.onnx").read_bytes()
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    images = to_tensor(photo.resize((16, 16))).expand(7, -1, -1, -1).numpy()
    probabilities = session.run(None, {"images": images})[0][-1]
    assert dict(zip(classes, probabilities, strict=True)) == pytest.approx(
        confidences(finished, photo), abs=1e-4
    )


@pytest.mark.parametrize(
    ("student", "args"),
    [
        ("small_resnet", "{width: 4}"),
        ("mobilenetv3_small_050", "null"),
        ("vit_tiny_patch16_224", "{depth: 2, embed_dim: 24, patch_size: 4}"),
    ],
)
def test_timm_loads_the_exported_folder_with_its_transform(cli, finished, photo, tmp_path, student, args):
    run, folder = tmp_path / "run", tmp_path / "exported"
    cli(
        "run",
        "--reuse",
        finished,
        "--out",
        run,
        *TINY,
        "--student",
        student,
        "--meta_distiller.backbone_args",
        args,
    )
    cli("export", "--model", run, "--format", "timm", "--out", folder)
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        probabilities = model(transform(photo)[None]).softmax(1)[0].tolist()
    found = dict(zip(model.pretrained_cfg["label_names"], probabilities, strict=True))
    assert found == pytest.approx(confidences(run, photo), abs=1e-4)


def test_only_what_fewdistill_wrote_is_replaced(cli, finished, tmp_path):
    timm.models._hub.save_for_hf(
        timm.create_model("test_resnet"), str(tmp_path / "timm"), safe_serialization=True
    )
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "theirs", [], [])), tmp_path / "onnx")
    (tmp_path / "notes").write_text("no model at all")
    before = snapshot(tmp_path)
    for kind, name in [("timm", "timm"), ("onnx", "onnx"), ("onnx", "notes")]:
        assert (
            "--force"
            in cli("export", "--model", finished, "--format", kind, "--out", tmp_path / name, status=1).err
        )
    assert snapshot(tmp_path) == before
    for kind in ("timm", "onnx"):
        for flags in (["--force"], []):
            printed = cli("export", "--model", finished, "--format", kind, "--out", tmp_path / kind, *flags).out
            assert "On 30 real images" in printed
    (tmp_path / "timm" / "model.safetensors").write_bytes(before[Path("timm/model.safetensors")])
    cli("export", "--model", finished, "--format", "timm", "--out", tmp_path / "timm", status=1)


def test_a_student_without_its_run_is_checked_on_made_up_pictures(cli, finished, tmp_path):
    model = shutil.copytree(finished / "student", tmp_path / "model")
    assert "made-up" in cli("export", "--model", model, "--format", "timm", "--out", tmp_path / "timm").out


def test_the_check_notices_preprocessing_that_differs(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("fewdistill_core.deploy.timm_folder.suits_timms_transform", lambda _: True)
    flags = ("--model", VERSION_ONE / "finished", "--format", "timm", "--out", tmp_path / "timm")
    assert "nothing was written" in cli("export", *flags, status=1).err


def test_an_export_that_differs_from_pytorch_is_not_written(cli, finished, tmp_path, monkeypatch):
    run = onnxruntime.InferenceSession.run
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *args: [run(*args)[0] + 2 * TOLERANCE])
    assert (
        "nothing was written" in cli("export", "--model", finished, "--out", tmp_path / "m.onnx", status=1).err
    )
    assert not list(tmp_path.iterdir())
