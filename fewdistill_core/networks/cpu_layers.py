"""Layers that PyTorch handles badly on a CPU, computed another way."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from timm.layers import Conv2dSame
from torch import Tensor, nn

_LARGEST_OUTPUT = 2
_QUICKER_IN = (torch.float32, torch.bfloat16)
_VECTOR_WIDTH = 16
_WIDEST_IN_BF16 = 3  # of the depthwise kernels that oneDNN has a quick backward pass for
_CENTRED = [((kernel, kernel), (kernel // 2, kernel // 2), "zeros") for kernel in (3, 5, 7)]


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


class SmallMapDepthwiseConv2d(nn.Conv2d):
    """Trains on a map smaller than its kernel as one matrix per channel, in the weights' precision.

    oneDNN's depthwise backward pass declines such maps. Its general one is slower, and is suspected of
    giving stray gradients in bf16.
    """

    def forward(self, x: Tensor) -> Tensor:
        kernel, dtype = self.kernel_size[0], SmallMapConv2d.dtype_on_cpu(x)
        if dtype is None or not self.training or max(x.shape[2:]) >= kernel:
            return _sparing_bf16(self, super().forward, x)
        rows, columns = (_meetings(side, kernel, self.stride[0]).to(self.weight) for side in x.shape[2:])
        with torch.autocast("cpu", enabled=False):
            matrices = self.weight.flatten(1) @ torch.kron(rows, columns).flatten(1)
            pixels = x.flatten(2).transpose(0, 1).to(self.weight).contiguous()  # (C, B, HW)
            y = pixels @ matrices.view(len(pixels), pixels.shape[2], -1)  # (C, B, hw)
        y = y.transpose(0, 1).unflatten(2, (rows.shape[2], columns.shape[2]))
        y = y if self.bias is None else y + self.bias[:, None, None]
        return y.to(dtype).contiguous(memory_format=torch.channels_last)


class SameDepthwiseConv2d(Conv2dSame):
    """With TensorFlow's padding."""

    def forward(self, x: Tensor) -> Tensor:
        return _sparing_bf16(self, super().forward, x)


def _sparing_bf16(depthwise: nn.Conv2d, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """A wide kernel trains in its weights' precision, which is five times as quick."""
    is_wide = depthwise.kernel_size[0] > _WIDEST_IN_BF16
    if not (is_wide and depthwise.training and SmallMapConv2d.dtype_on_cpu(x) == torch.bfloat16):
        return forward(x)
    with torch.autocast("cpu", enabled=False):
        return forward(x.to(depthwise.weight)).bfloat16()


def _meetings(side: int, kernel: int, stride: int) -> Tensor:
    """(taps, inputs, outputs) along one side: whether that tap joins that input to that output."""
    offsets = torch.arange(side)[:, None] - torch.arange(0, side, stride)
    return offsets == torch.arange(kernel)[:, None, None] - kernel // 2


class TokenLinear(nn.Linear):
    """A transformer's, for inference in float32. On AMD's processors oneDNN is twice as quick as MKL."""

    def forward(self, x: Tensor) -> Tensor:
        is_plain = SmallMapConv2d.dtype_on_cpu(x) == x.dtype == torch.float32 and not torch.is_grad_enabled()
        if is_plain and x.ndim > 2 and x.numel() and torch.backends.mkldnn.is_available():
            return super().forward(x.to_mkldnn()).to_dense()
        return super().forward(x)

    def _get_name(self) -> str:
        return nn.Linear.__name__  # stored embeddings are keyed by the layers' names


class WrittenOutHardsigmoid(nn.Module):
    """PyTorch's has no second derivative, and OpenCV takes any product with it for a hard swish."""

    def forward(self, x: Tensor) -> Tensor:
        return (x / 6 + 0.5).clamp(0, 1)


def adapt_layers(network: nn.Module) -> nn.Module:
    """Changes how those layers compute, and neither their weights nor their names."""
    for module in network.modules():
        if type(module) is nn.Linear:
            module.__class__ = TokenLinear
        if type(module) is Conv2dSame and module.groups > 1:
            module.__class__ = SameDepthwiseConv2d
        if type(module) is not nn.Conv2d or module.dilation != (1, 1):
            continue
        form = (module.kernel_size, module.padding, module.padding_mode)
        if module.groups > 1:
            is_depthwise = module.groups == module.in_channels == module.out_channels
            if is_depthwise and form in _CENTRED and module.stride in ((1, 1), (2, 2)):
                module.__class__ = SmallMapDepthwiseConv2d
        elif form == ((3, 3), (1, 1), "zeros") and module.stride in ((1, 1), (2, 2)):
            module.__class__ = SmallMapConv2d
        elif (
            form == ((1, 1), (0, 0), "zeros") and module.stride == (2, 2) and module.in_channels < _VECTOR_WIDTH
        ):
            module.__class__ = NarrowShortcutConv2d
    return network


def restore_layers(network: nn.Module) -> None:
    for module in network.modules():
        if type(module).__module__ == __name__ and isinstance(module, nn.Conv2d | nn.Linear):
            module.__class__ = type(module).__bases__[0]
