"""The external network, from timm or Hugging Face, by name or from a folder."""

from pathlib import Path
from typing import Any

import timm

from fewdistill_core.errors import FewdistillError, require
from fewdistill_core.files import read_json
from fewdistill_core.networks.build import BUILT_IN, Architecture, as_network, build_network, require_known
from fewdistill_core.networks.network import Network

_USUAL_SIZE = 224


def require_known_external(name: str) -> None:
    """Repositories and folders, which have a slash, are checked when they are loaded."""
    if "/" not in name.removeprefix("timm/"):
        require_known(name.removeprefix("timm/"))


def build_external(name: str, image_size: int | None, pretrained: bool) -> Network:
    """A network that outputs its embedding. Without `image_size`, it takes its published size."""
    name = name.removeprefix("timm/")
    if "/" not in name:
        config = None if name == BUILT_IN else timm.models.get_pretrained_cfg(name)
        published = config.input_size[-1] if config else _USUAL_SIZE
        return build_network(Architecture(name, 0, image_size or published), pretrained)
    config_file = Path(name) / "config.json"
    is_folder = Path(name).is_absolute() or Path(name).is_dir()
    require(
        config_file.is_file() or not is_folder,
        f"The external network {name} is not a folder with a config.json, as timm and transformers save them.",
    )
    try:
        if is_folder and "architecture" in read_json(config_file):
            body: Any = timm.create_model(f"local-dir:{name}", pretrained, num_classes=0)
            return as_network(body, image_size or body.pretrained_cfg["input_size"][-1])
        from fewdistill_core.networks.hugging_face import load_hugging_face  # transformers takes seconds

        return load_hugging_face(name, image_size, pretrained)
    except OSError as error:
        remedy = (
            "It needs its weights and, from transformers, a preprocessor_config.json."
            if is_folder
            else "Check its name, and run `fewdistill fetch` where huggingface.co can be reached."
        )
        raise FewdistillError(f"Cannot get the external network {name}. {remedy}") from error
    except (TypeError, ValueError, KeyError, RuntimeError, AssertionError) as error:
        size = f"{image_size} px" if image_size else "its own size"
        raise FewdistillError(
            f"Cannot use {name} as the external network at {size}: "
            f"{error}. It must be an image backbone; see also meta_distiller.external_size."
        ) from error
