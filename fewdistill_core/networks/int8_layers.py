"""A frozen transformer's linear layers in int8, for embedding on x86 processors that lack bf16."""

import torch
from torch import Tensor, nn

_WEIGHT_LEVELS = 63  # seven bits, since processors without VNNI overflow on eight
_LEVELS, _ZERO = 127, 128


class Int8Linear(nn.Module):
    """Each token has its own scale, so an image's vector does not depend on its batch."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight = linear.weight.data  # some models ask for its type
        self.scales = linear.weight.abs().amax(1).clamp(min=1e-12) / _WEIGHT_LEVELS
        self.zeros = torch.zeros(len(self.scales), dtype=torch.int64)
        self.bias = self.zeros.float() if linear.bias is None else linear.bias.data
        whole = (linear.weight / self.scales[:, None]).round().to(torch.int8)
        self.packed = torch.ops.onednn.qlinear_prepack(whole, None)

    def forward(self, x: Tensor) -> Tensor:
        scales = torch.maximum(x.amax(-1, keepdim=True), -x.amin(-1, keepdim=True)).clamp_(min=1e-12) / _LEVELS
        whole = (x / scales).add_(_ZERO + 0.5).short().byte()  # straight to bytes is several times slower
        y = torch.ops.onednn.qlinear_pointwise(
            whole, 1.0, _ZERO, self.packed, self.scales, self.zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return torch.addcmul(self.bias, y, scales, out=y)


def gains_from_int8(device: torch.device, dtype: torch.dtype) -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX") and torch.backends.mkldnn.is_available()
    return device.type == "cpu" and dtype == torch.float32 and is_x86


def quantise(frozen: nn.Module, image: Tensor) -> bool:
    """In place: the layers that are called on that image's tokens. It says whether there were any."""
    names, on_tokens = (
        {layer: name for name, layer in frozen.named_modules() if isinstance(layer, nn.Linear)},
        {},
    )
    hooks = [
        layer.register_forward_pre_hook(lambda layer, inputs: on_tokens.update({layer: inputs[0].ndim == 3}))
        for layer in names
    ]
    frozen(image)
    for hook in hooks:
        hook.remove()
    for layer in filter(on_tokens.get, names):
        frozen.set_submodule(names[layer], Int8Linear(layer))
    return any(on_tokens.values())
