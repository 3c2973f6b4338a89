"""A file per command. Its function's signature gives its flags, and its docstring the help.

Each imports PyTorch only when it is called, so that `--help` answers at once.
"""

from collections.abc import Callable
from pkgutil import resolve_name

_ORDER = (
    "label run predict export evaluate audit suggest compare report submit status fetch settings config embed"
)
_HOMES = {name: name for name in _ORDER.split()} | dict.fromkeys(("fit", "validate", "test"), "stage")
COMMANDS: dict[str, Callable[..., None]] = {
    name: resolve_name(f"{__name__}.{module}:{name}") for name, module in _HOMES.items()
}
