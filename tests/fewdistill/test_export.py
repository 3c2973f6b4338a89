import json

import onnxruntime
import pytest
import timm
import torch
from PIL import Image, ImageOps
from torchvision.transforms.functional import to_tensor

import fewdistill
from fewdistill_core import export
from support.commands import REPOSITORY, TINY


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


def test_both_exports_look_at_the_centre_alone(cli, colours, tmp_path):
    run = tmp_path / "run"
    cli("run", "--data", colours, "--out", run, *TINY, "--teachers", 1, "--data.centre_crop", 0.5)
    plain = Image.new("RGB", (16, 16), "red")
    framed = ImageOps.expand(plain.crop((0, 0, 12, 12)), 2, "blue")
    expected = confidences(run, plain)
    expected = pytest.approx([expected[name] for name in sorted(expected)], abs=1e-4)

    cli("export", "--model", run, "--out", tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert session.run(None, {"images": to_tensor(framed)[None].numpy()})[0][0].tolist() == expected

    cli("export", "--model", run, "--format", "timm", "--out", tmp_path / "timm")
    model = timm.create_model(f"local-dir:{tmp_path / 'timm'}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    assert model(transform(framed)[None]).softmax(1)[0].tolist() == expected


def test_an_export_that_differs_from_pytorch_is_not_written(cli, finished, tmp_path, monkeypatch):
    run = onnxruntime.InferenceSession.run
    monkeypatch.setattr(
        onnxruntime.InferenceSession, "run", lambda *args: [run(*args)[0] + 2 * export.TOLERANCE]
    )
    assert (
        "nothing was written" in cli("export", "--model", finished, "--out", tmp_path / "m.onnx", status=1).err
    )
    assert not list(tmp_path.iterdir())
