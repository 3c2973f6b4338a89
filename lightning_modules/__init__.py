"""The three stages. Each takes its settings in `__init__` and its networks in `build`."""

from lightning_modules.merger import Merger
from lightning_modules.meta_distiller import MetaDistiller
from lightning_modules.teacher import Teacher

__all__ = ["Merger", "MetaDistiller", "Teacher"]
