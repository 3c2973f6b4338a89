"""Filling a page's template. Whatever it is given is shown as text."""

import base64
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined


def rendered(template: str, /, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined
    )
    environment.filters["embedded"] = _embedded
    environment.filters["percent"] = lambda share: "–" if share is None else f"{share:.1%}"
    return environment.get_template(template).render(**values)


def _embedded(file: bytes) -> str:
    return f"data:image/{'png' if file[1:4] == b'PNG' else 'jpeg'};base64,{base64.b64encode(file).decode()}"
