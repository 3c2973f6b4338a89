"""The terms of the student's loss."""

from fewdistill_core.losses.loss import Lesson, Loss
from fewdistill_core.losses.terms import EmbeddingLoss, LabelLoss, MapLoss, SoftLabelLoss

__all__ = ["EmbeddingLoss", "LabelLoss", "Lesson", "Loss", "MapLoss", "SoftLabelLoss"]
