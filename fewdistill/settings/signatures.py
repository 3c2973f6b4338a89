"""Settings and flags as their typed signatures and docstrings define them."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, get_type_hints

from docstring_parser import DocstringStyle, parse


class Argument(NamedTuple):
    hint: Any
    default: Any  # inspect.Parameter.empty where it is required
    help: str
    is_positional: bool


@cache
def arguments_of(owner: Callable[..., Any]) -> dict[str, Argument]:
    """A function's, or a constructor's together with those that its `**kwargs` hand on to its base classes."""
    if not isinstance(owner, type):
        return _own(owner, owner.__doc__)
    found: dict[str, Argument] = {}
    for base in owner.__mro__[:-1]:
        if constructor := vars(base).get("__init__"):
            own = _own(constructor, constructor.__doc__ or base.__doc__)
            found = own | found
            if not inspect.getfullargspec(constructor).varkw:
                break
    return found


def _own(function: Callable[..., Any], docstring: str | None) -> dict[str, Argument]:
    hints = get_type_hints(function, include_extras=True)
    helps = {each.arg_name: each.description for each in parse(docstring, DocstringStyle.GOOGLE).params}
    return {
        name: Argument(
            hints.get(name, Any), own.default, helps.get(name) or "", own.kind == own.POSITIONAL_ONLY
        )
        for name, own in inspect.signature(function).parameters.items()
        if name != "self" and own.kind not in (own.VAR_KEYWORD, own.VAR_POSITIONAL)
    }
