"""The built-in network: a narrow ResNet in which each remedy for vanishing gradients is a setting."""

from dataclasses import dataclass
from typing import Any

from timm.models.resnet import BasicBlock, ResNet
from torch import Tensor, nn

from fewdistill_core.errors import require

_ACTIVATIONS = ("relu", "leaky_relu", "elu", "gelu", "sigmoid", "tanh")
_INITIALISATIONS = ("matched", "he", "xavier", "small")
_SIGMOID_GAIN = 4.0  # the inverse of its slope at zero


@dataclass(frozen=True)
class SmallResNet:
    """Its fields are the `backbone_args` of `small_resnet`."""

    width: int = 16  # channels of the first of four stages; each stage doubles them
    depth: int = 1  # two-convolution blocks per stage
    activation: str = "relu"
    batch_norm: bool = True
    residual: bool = True
    init: str = "matched"

    def __post_init__(self) -> None:
        require(
            self.activation in _ACTIVATIONS, f"activation is {self.activation!r}; choose from {_ACTIVATIONS}."
        )
        require(self.init in _INITIALISATIONS, f"init is {self.init!r}; choose from {_INITIALISATIONS}.")
        require(self.width >= 2 and self.depth >= 1, "small_resnet needs a width from 2 and a depth from 1.")

    @property
    def saturates(self) -> bool:
        return self.activation in ("sigmoid", "tanh")

    @property
    def is_in_timm(self) -> bool:
        return self.batch_norm and self.residual and not self.saturates

    def timm_args(self) -> dict[str, Any]:
        """Where `is_in_timm`, timm's `resnet18` builds this network from these."""
        return {
            "layers": [self.depth] * 4,
            "channels": [self.width * 2**stage for stage in range(4)],
            "stem_type": "deep",
            "stem_width": self.width // 2,
            "act_layer": self.activation,
            "zero_init_last": False,
        }

    def build(self, outputs: int) -> nn.Module:
        block: Any = (_BypassedBlock if self.saturates else BasicBlock) if self.residual else _PlainBlock
        norm = nn.BatchNorm2d if self.batch_norm else _NoNorm
        network = ResNet(block, num_classes=outputs, norm_layer=norm, **self.timm_args())
        for module in list(network.modules()):
            if type(module) is _PlainBlock:
                module.downsample = None
            elif isinstance(module, nn.Conv2d):
                self._initialise(module)
        return network

    def _initialise(self, convolution: nn.Conv2d) -> None:
        if self.init == "small":
            nn.init.normal_(convolution.weight, std=0.01)
        elif self.init == "he" or (self.init == "matched" and not self.saturates):
            nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu")
        elif self.activation == "sigmoid":
            nn.init.xavier_normal_(convolution.weight, _SIGMOID_GAIN)
            # Xavier assumes inputs centred on zero; weights that sum to zero cancel the sigmoid's 1/2.
            convolution.weight.data -= convolution.weight.data.mean(1, keepdim=True) * (
                convolution.in_channels > 3
            )
        else:
            nn.init.xavier_normal_(convolution.weight)


class _PlainBlock(BasicBlock):
    def forward(self, x: Tensor) -> Tensor:
        return self.act2(self.bn2(self.conv2(self.act1(self.bn1(self.conv1(x))))))


class _BypassedBlock(_PlainBlock):
    """Adds after the activation: a saturating one would shrink the shortcut's gradient too."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + (self.downsample(x) if self.downsample else x)


class _NoNorm(nn.Module):
    """Stands in for BatchNorm and supplies the bias that the convolution before it lacks."""

    def __init__(self, channels: int, **_placement: Any) -> None:
        super().__init__()
        self.bias = nn.Parameter(Tensor(channels).zero_())

    def forward(self, x: Tensor) -> Tensor:
        return x + self.bias.view(1, -1, 1, 1).to(x.dtype)
