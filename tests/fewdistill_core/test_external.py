import json
import re
import shutil
from dataclasses import asdict
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import safetensors.torch
import timm
import torch
import transformers
from huggingface_hub import constants as hub
from huggingface_hub.errors import GatedRepoError
from PIL import Image

from fewdistill_core.errors import FewdistillError
from fewdistill_core.networks import NetworkSpec, build_network, freeze
from fewdistill_core.networks.layer_rates import parameters_by_depth

MEAN, STD = [0.1, 0.2, 0.3], [0.5, 0.6, 0.7]
TOKENS = {"hidden_size": 8, "num_hidden_layers": 8, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
CONFIGS = {
    "dinov2": (transformers.Dinov2Config(**TOKENS), [4, 4, 4, 4]),
    "vit": (transformers.ViTConfig(**TOKENS, intermediate_size=8), [4, 4, 4, 4]),
    "resnet": (transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4), [8, 4, 2, 1]),
}


def build_external(name, size, pretrained):
    return build_network(NetworkSpec(name, 0, size), pretrained)


def saved(config, folder, **processing):
    model = transformers.AutoModel.from_config(config).eval()
    model.save_pretrained(folder)
    preprocessing = {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 32}}
    preprocessing["crop_size"] = {"height": 32, "width": 32}
    (folder / "preprocessor_config.json").write_text(
        json.dumps(preprocessing | {"image_mean": MEAN, "image_std": STD} | processing)
    )
    return model


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_hugging_face_folder_runs_at_its_own_size_and_normalisation(tmp_path, kind):
    config, sides = CONFIGS[kind]
    model, images = saved(config, tmp_path), torch.rand(2, 3, 32, 32)
    network = freeze(build_external(str(tmp_path), None, True))
    assert [shape.height for shape in network.shapes] == sides
    normalised = (images - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)
    expected, found = model(normalised, output_hidden_states=True), network(images)
    last, state = expected.last_hidden_state, expected.hidden_states[-1]
    if kind == "resnet":
        embedding, deepest = last.mean((2, 3)), state.flatten(2)
    else:
        embedding, deepest = torch.cat([last[:, 0], last[:, 1:].mean(1)], 1), state[:, 1:].mT
    torch.testing.assert_close(found.logits, embedding, atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(found.maps[-1].flatten(2), deepest, atol=1e-4, rtol=1e-3)
    assert build_external(str(tmp_path), 64, True).shapes[-1].height == 2 * sides[-1]


def test_the_embeddings_are_the_mean_patches_of_three_depths_and_then_the_output(tmp_path):
    model, images = saved(CONFIGS["dinov2"][0], tmp_path), torch.rand(2, 3, 32, 32)
    network = freeze(build_external(str(tmp_path), None, True))
    normalised = (images - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)
    states = model(normalised, output_hidden_states=True).hidden_states
    expected = [*(states[block][:, 1:].mean(1) for block in (2, 4, 6)), network.classify(images)]
    torch.testing.assert_close(list(network(images).pooled().split(network.widths, 1)), expected)


def test_a_timm_folder_gives_its_own_weights(tmp_path):
    model = timm.create_model("test_resnet").eval()
    timm.models._hub.save_for_hf(model, str(tmp_path), safe_serialization=True)
    network = build_external(str(tmp_path), None, True)
    assert network.image_size == model.pretrained_cfg["input_size"][-1]
    assert torch.equal(network.body.layer1[0].conv1.weight, model.layer1[0].conv1.weight)


def test_a_timm_name_takes_its_published_size():
    assert build_external("timm/test_vit", None, False).image_size == 160


def test_folders_that_hold_no_image_backbone_are_named(tmp_path):
    with pytest.raises(FewdistillError, match=r"is not a folder with a config\.json"):
        build_external(str(tmp_path), None, True)
    saved(transformers.BertConfig(vocab_size=8, hidden_size=12, num_hidden_layers=1), tmp_path)
    with pytest.raises(FewdistillError, match="must be an image backbone"):
        build_external(str(tmp_path), None, True)
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(FewdistillError, match=r"preprocessor_config\.json"):
        build_external(str(tmp_path), None, True)


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_hugging_face_student_has_weights_at_every_depth_and_is_built_again_without_its_folder(
    tmp_path, kind
):
    saved(CONFIGS[kind][0], tmp_path / "net")
    network, images = (
        build_network(NetworkSpec(str(tmp_path / "net"), 3), True).eval(),
        torch.rand(2, 3, 32, 32),
    )
    depths = parameters_by_depth(network)
    assert len(depths) == 5 and all(depths)
    shutil.rmtree(tmp_path / "net")
    written = json.dumps(asdict(network.spec))
    assert str(tmp_path) not in written
    (again := build_network(NetworkSpec(**json.loads(written))).eval()).load_state_dict(network.state_dict())
    assert again.normalisation == {"mean": MEAN, "std": STD}
    torch.testing.assert_close(again.classify(images), network.classify(images))


@pytest.mark.parametrize(
    "processing",
    [
        {"do_normalize": False},
        {"do_rescale": False},
        {"image_processor_type": "MobileViTImageProcessor", "do_flip_channel_order": True},
    ],
)
def test_a_network_gets_the_pixels_that_its_own_processor_would_give(tmp_path, processing):
    model = saved(CONFIGS["resnet"][0], tmp_path, **processing)
    pixels = torch.randint(256, (32, 32, 3), dtype=torch.uint8)
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path)
    expected = model(**processor(Image.fromarray(pixels.numpy()), return_tensors="pt")).last_hidden_state
    network = build_external(str(tmp_path), None, True).eval()
    (again := build_network(network.spec).eval()).load_state_dict(network.state_dict())
    for own in (network, again):
        found = own.classify(pixels.permute(2, 0, 1)[None] / 255)
        torch.testing.assert_close(found, expected.mean((2, 3)), atol=1e-4, rtol=1e-3)


def test_a_masked_autoencoder_sees_every_patch_in_its_place(tmp_path):
    saved(transformers.ViTMAEConfig(**TOKENS, intermediate_size=8), tmp_path)
    network, images = build_external(str(tmp_path), None, True).eval(), torch.rand(2, 3, 32, 32)
    changed = images.clone()
    changed[..., :8, 16:24] = 0
    moved = (network(changed).maps[0] - network(images).maps[0]).norm(dim=1)
    assert moved.shape == (2, 4, 4) and moved.flatten(1).argmax(1).tolist() == [2, 2]
    assert torch.equal(network(images).logits, network(images).logits)


def test_a_network_that_does_not_repeat_itself_is_refused(tmp_path, monkeypatch):
    saved(CONFIGS["vit"][0], tmp_path)
    monkeypatch.setattr(torch.nn.Dropout, "forward", lambda _, x: x + torch.randn_like(x))
    with pytest.raises(FewdistillError, match="another answer each time"):
        build_external(str(tmp_path), None, True)


def test_register_tokens_stay_out_of_a_small_map(tmp_path):
    model = saved(transformers.Dinov2WithRegistersConfig(**TOKENS, num_register_tokens=4), tmp_path)
    network, images = build_external(str(tmp_path), 16, True).eval(), torch.rand(2, 3, 16, 16)
    expected, found = model(network.normalised(images), output_hidden_states=True), network(images)
    torch.testing.assert_close(found.maps[-1].flatten(2), expected.hidden_states[-1][:, 5:].mT)
    torch.testing.assert_close(found.logits[:, 8:], expected.last_hidden_state[:, 5:].mean(1))


def test_a_windows_path_is_a_folder():
    with pytest.raises(FewdistillError, match="is not a folder with a config"):
        build_external(r"C:\models\mine", None, True)


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """Stands in for the hub, and notes at each request whether it was allowed."""
    safetensors.torch.save_file(timm.create_model("test_resnet").state_dict(), tmp_path / "weights")
    state = SimpleNamespace(online=[], is_cached=False, error=None)

    def download(*_, **__):
        state.online.append(not hub.HF_HUB_OFFLINE)
        if not state.is_cached and hub.HF_HUB_OFFLINE:
            raise FileNotFoundError
        if state.error:
            raise state.error
        state.is_cached = True
        return tmp_path / "weights"

    monkeypatch.setattr(hub, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(timm.models._hub, "hf_hub_download", download)
    return state


def test_the_hub_is_asked_only_for_what_is_not_cached_and_that_changes_no_weight(downloads):
    heads = []
    for _ in range(2):
        torch.manual_seed(0)
        heads.append(build_network(NetworkSpec("test_resnet", 3), True).body.fc.weight)
    assert downloads.online == [False, True, False] and not hub.HF_HUB_OFFLINE
    assert torch.equal(*heads)


def test_a_gated_repository_asks_for_a_login(downloads):
    downloads.error = GatedRepoError("401", response=Mock(headers={}))
    with pytest.raises(FewdistillError, match="needs a login"):
        build_external("test_resnet", None, True)


@pytest.mark.slow
def test_a_repositorys_commit_is_recorded():
    assert re.fullmatch("[0-9a-f]{40}", build_external("facebook/dinov2-small", 28, True).spec.weights)


def test_a_recorded_commit_is_asked_for_though_the_repository_has_moved_on(tmp_path, monkeypatch):
    repository, (old, new) = tmp_path / "models--some--net", ("a" * 40, "b" * 40)
    models = [saved(CONFIGS["vit"][0], repository / "snapshots" / commit) for commit in (old, new)]
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(new)
    monkeypatch.setattr(hub, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub, "HF_HUB_OFFLINE", True)
    for asked, commit, model in ((old, old, models[0]), (None, new, models[1])):
        network = build_network(NetworkSpec("some/net", weights=asked), True)
        assert network.spec.weights == commit
        assert torch.equal(network.body.model.embeddings.cls_token, model.embeddings.cls_token)
