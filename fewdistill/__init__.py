"""Image classification with few labels: run a recipe, load its student, predict."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fewdistill.api import run
    from fewdistill.curating.auditing import Finding, audit
    from fewdistill.curating.evaluating import Evaluation, evaluate
    from fewdistill.curating.suggesting import Suggestion, suggest
    from fewdistill.runs.results import Result
    from fewdistill_core.deploy.predictor import Prediction
    from fewdistill_core.deploy.student import Student, load_student
    from fewdistill_core.errors import FewdistillError

__all__ = [
    "Evaluation",
    "FewdistillError",
    "Finding",
    "Prediction",
    "Result",
    "Student",
    "Suggestion",
    "audit",
    "evaluate",
    "load_student",
    "run",
    "suggest",
]

# Imported on first use, so that `--help` loads no PyTorch and prediction no Lightning.
_HOMES = {
    "run": "fewdistill.api",
    **dict.fromkeys(("audit", "Finding"), "fewdistill.curating.auditing"),
    **dict.fromkeys(("evaluate", "Evaluation"), "fewdistill.curating.evaluating"),
    **dict.fromkeys(("suggest", "Suggestion"), "fewdistill.curating.suggesting"),
    "Result": "fewdistill.runs.results",
    "FewdistillError": "fewdistill_core.errors",
    "Prediction": "fewdistill_core.deploy.predictor",
    "Student": "fewdistill_core.deploy.student",
    "load_student": "fewdistill_core.deploy.student",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fewdistill' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
