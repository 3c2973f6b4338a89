"""The one builder of students, teachers and external networks."""

from dataclasses import replace

import timm

from fewdistill_core.errors import FewdistillError, suggestion
from fewdistill_core.networks.from_timm import from_timm
from fewdistill_core.networks.network import Network
from fewdistill_core.networks.spec import BUILT_IN, NetworkSpec, is_folder, library_of


def require_known(*names: str) -> None:
    """Repositories and folders, which have a slash, are checked when they are loaded."""
    for name in (name.removeprefix("timm/") for name in names):
        if name != BUILT_IN and "/" not in name and not timm.is_model(name):
            raise FewdistillError(
                f"Unknown backbone {name!r}.{suggestion(name, [BUILT_IN, *timm.list_models()])} "
                f"Use {BUILT_IN}, a name from timm.list_models(), or a Hugging Face repository."
            )


def build_network(spec: NetworkSpec, pretrained: bool = False) -> Network:
    """Its `spec` is the given one, completed."""
    if spec.reads_depths:
        network = build_network(replace(spec, outputs=0, reads_depths=False), pretrained)
        network.add_head(spec.outputs)
        network.spec = replace(network.spec or spec, outputs=spec.outputs, reads_depths=True)
        return network
    if not spec.library:
        require_known(spec.name)
        spec = replace(spec, library=library_of(spec.name))
    try:
        if spec.library != "transformers":
            return from_timm(spec, pretrained)
        from fewdistill_core.networks.hugging_face import from_transformers  # it takes seconds to import

        return from_transformers(spec, pretrained)
    except OSError as error:
        remedy = (
            "It needs its weights and, from transformers, a preprocessor_config.json."
            if is_folder(spec.name)
            else "Check its name. Run `fewdistill fetch` with the same flags where huggingface.co can be "
            "reached, or set pretrained (for the external network, external_pretrained) to false."
        )
        raise FewdistillError(
            f"Cannot get the network {spec.name} ({type(error).__name__}). {remedy}"
        ) from error
    except (TypeError, ValueError, KeyError, RuntimeError, AssertionError) as error:
        size = f"{spec.image_size} px images" if spec.image_size else "its own size"
        raise FewdistillError(
            f"Cannot build {spec.name} for {size} with arguments {spec.args}: {error}. "
            "It must be an image backbone; check its name, its input size and backbone_args."
        ) from error
