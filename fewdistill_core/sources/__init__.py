"""What a student learns from."""

from fewdistill_core.sources.external import External, StoredExternal
from fewdistill_core.sources.merged import MergedTeachers
from fewdistill_core.sources.source import MapUse, Source, Targets, TrainingSet

__all__ = ["External", "MapUse", "MergedTeachers", "Source", "StoredExternal", "Targets", "TrainingSet"]
