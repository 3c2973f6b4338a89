"""Callbacks: save each stage's artifact and checkpoints, and record what the report shows."""

from callbacks.checkpoint import Checkpoint
from callbacks.gradient_flow import GradientFlow
from callbacks.history import History
from callbacks.progress import Progress
from callbacks.save_artifact import SaveMerger, SaveTeacher
from callbacks.save_student import SaveStudent

__all__ = [
    "Checkpoint",
    "GradientFlow",
    "History",
    "Progress",
    "SaveMerger",
    "SaveStudent",
    "SaveTeacher",
]
