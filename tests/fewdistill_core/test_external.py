import json
import shutil
from dataclasses import asdict

import pytest
import timm
import torch
import transformers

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


def saved(config, folder):
    model = transformers.AutoModel.from_config(config).eval()
    model.save_pretrained(folder)
    preprocessing = {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}
    (folder / "preprocessor_config.json").write_text(
        json.dumps(preprocessing | {"image_mean": MEAN, "image_std": STD})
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
