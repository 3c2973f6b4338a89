"""Two kinds of convolution that oneDNN handles badly on a CPU, computed another way."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LARGEST_OUTPUT = 2
_QUICKER_IN = (torch.float32, torch.bfloat16)
_VECTOR_WIDTH = 16


class SmallMapConv2d(nn.Conv2d):
    """3x3 on a tiny map as one matrix product, which is quicker than reordering the weights."""

    @staticmethod
    def dtype_on_cpu(x: Tensor) -> torch.dtype | None:
        """What a convolution of `x` computes in; None on another device, or while compiling."""
        if not x.is_cpu or torch.compiler.is_compiling():
            return None
        return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype

    def forward(self, x: Tensor) -> Tensor:
        stride = self.stride[0]
        if max(x.shape[2:]) > _LARGEST_OUTPUT * stride or self.dtype_on_cpu(x) not in _QUICKER_IN:
            return super().forward(x)
        padded = F.pad(x, (1, 1, 1, 1)).permute(0, 2, 3, 1)  # (B, H + 2, W + 2, C)
        patches = padded.unfold(1, 3, stride).unfold(2, 3, stride).movedim(3, -1).flatten(3)  # (B, h, w, 9C)
        return F.linear(patches, self.weight.permute(0, 2, 3, 1).flatten(1), self.bias).permute(0, 3, 1, 2)


class NarrowShortcutConv2d(nn.Conv2d):
    """1x1 with stride 2. On under a vector's width of channels, oneDNN's backward pass corrupts the heap."""

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x[:, :, ::2, ::2], self.weight, self.bias)


def adapt_convolutions(network: nn.Module) -> nn.Module:
    """Changes how those convolutions compute, and neither their weights nor their names."""
    for module in network.modules():
        if type(module) is not nn.Conv2d or (module.dilation, module.groups) != ((1, 1), 1):
            continue
        form = (module.kernel_size, module.padding, module.padding_mode)
        if form == ((3, 3), (1, 1), "zeros") and module.stride in ((1, 1), (2, 2)):
            module.__class__ = SmallMapConv2d
        elif (
            form == ((1, 1), (0, 0), "zeros") and module.stride == (2, 2) and module.in_channels < _VECTOR_WIDTH
        ):
            module.__class__ = NarrowShortcutConv2d
    return network
