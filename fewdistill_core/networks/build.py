"""Networks by name: the built-in one, or any of timm's."""

import inspect
from dataclasses import dataclass, field
from typing import Any

import timm
from torch import nn

from fewdistill_core.errors import FewdistillError, require, suggestion
from fewdistill_core.networks.convolutions import adapt_convolutions
from fewdistill_core.networks.network import DEPTHS, IMAGENET_MEAN, IMAGENET_STD, Network, evenly_spaced
from fewdistill_core.networks.small_resnet import SmallResNet

BUILT_IN = "small_resnet"


@dataclass(frozen=True)
class Architecture:
    """All that is needed to build a network again."""

    name: str
    outputs: int
    image_size: int
    args: dict[str, Any] = field(default_factory=dict)

    def timm_args(self) -> dict[str, Any]:
        """The arguments of `timm.create_model`. Transformers size their position embeddings from the image."""
        config = timm.models.get_pretrained_cfg(self.name)
        fixed_size = config is not None and config.fixed_input_size
        return {"img_size": self.image_size, **self.args} if fixed_size else dict(self.args)


def require_known(*names: str) -> None:
    for name in names:
        if name != BUILT_IN and not timm.is_model(name):
            raise FewdistillError(
                f"Unknown backbone {name!r}.{suggestion(name, [BUILT_IN, *timm.list_models()])} "
                f"Use {BUILT_IN} or a name from timm.list_models()."
            )


def build_network(architecture: Architecture, pretrained: bool = False) -> Network:
    require_known(name := architecture.name)
    try:
        body = _built_in(architecture, pretrained) if name == BUILT_IN else _from_timm(architecture, pretrained)
        return as_network(body, architecture.image_size)
    except (TypeError, ValueError, RuntimeError, AssertionError) as error:
        raise FewdistillError(
            f"Cannot build {name} for {architecture.image_size} px images with arguments {architecture.args}: "
            f"{error}. Check the name, image_size and backbone_args."
        ) from error


def as_network(body: nn.Module, image_size: int) -> Network:
    """Wrap a model that describes itself as timm's do."""
    config = getattr(body, "pretrained_cfg", {})
    return Network(
        adapt_convolutions(body),
        _taps(body),
        image_size,
        config.get("mean", IMAGENET_MEAN),
        config.get("std", IMAGENET_STD),
        channels_last_taps=str(getattr(body, "output_fmt", "")).endswith("NHWC"),
    )


def _built_in(architecture: Architecture, pretrained: bool) -> nn.Module:
    require(
        not pretrained, f"{BUILT_IN} has no pretrained weights; set pretrained to false or name a timm model."
    )
    known = list(inspect.signature(SmallResNet).parameters)
    for key in architecture.args:
        require(key in known, f"{BUILT_IN} has no argument {key!r}; it takes {', '.join(known)}.")
    return SmallResNet(**architecture.args).build(architecture.outputs)


def _from_timm(architecture: Architecture, pretrained: bool) -> nn.Module:
    try:
        body = timm.create_model(
            architecture.name, pretrained, num_classes=architecture.outputs, **architecture.timm_args()
        )
    except OSError as error:
        raise FewdistillError(
            f"Cannot get the pretrained weights of {architecture.name} ({type(error).__name__}). "
            "Run `fewdistill fetch` with the same flags where huggingface.co can be reached, "
            "or set pretrained (for the external network, external_pretrained) to false."
        ) from error
    _quieten(body.get_classifier())  # type: ignore[operator]
    return body


def _quieten(classifier: nn.Module) -> None:
    """timm sizes MobileNets' and EfficientNets' heads by their classes, so a few give huge first logits."""
    if isinstance(classifier, nn.Linear):
        excess = classifier.weight.detach().std() * classifier.in_features**0.5
        if excess > 1:
            classifier.weight.detach().div_(excess * 3**0.5)  # to PyTorch's usual spread


def _taps(body: nn.Module) -> list[str]:
    """The last four resolutions of a pyramid, or four evenly spaced blocks of a network with one resolution."""
    levels = list(getattr(body, "feature_info", ()))
    modules = dict(body.named_modules())
    names = [level["module"] for level in levels if level["module"] in modules]
    if len({level["reduction"] for level in levels}) > 1 and names:
        return names[-DEPTHS:]
    if not names:
        stack = next((name for name in ("blocks", "stages", "layers", "transformers") if name in modules), None)
        if stack is None:
            raise ValueError("it declares no feature maps")
        names = [f"{stack}.{child}" for child, _ in modules[stack].named_children()]
    return evenly_spaced(names)
