"""What a run's folder holds for its report."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from callbacks.analysis import read_analysis
from callbacks.gradient_flow import GRADIENTS
from callbacks.history import HISTORY
from fewdistill.runs.folder import Run
from fewdistill.runs.jobs import STUDENT, Job
from fewdistill.runs.results import METRICS
from fewdistill_core.answers import Answers
from fewdistill_core.artifacts import PREDICTIONS, Artifact, headline_split
from fewdistill_core.files import read_json


@dataclass
class Evidence:
    run: Run

    @cached_property
    def student(self) -> Artifact:
        return self.run.artifact(STUDENT)

    @cached_property
    def teachers(self) -> list[Artifact]:
        return [self.run.artifact(job) for job in self.run.jobs if job.section == "teacher"]

    @cached_property
    def split(self) -> str | None:
        """The images that the student is judged on."""
        return headline_split(self.student.manifest)

    @cached_property
    def answers(self) -> Answers:
        """The student's, with calibrated logits."""
        stored = Answers.stored(self.student.tensors(PREDICTIONS), str(self.split))
        return replace(stored, logits=stored.logits / self.student.manifest["temperature"])

    @cached_property
    def analysis(self) -> dict[str, Any]:
        return read_analysis(self.run.folder)

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """As the run measured them when it finished."""
        return _read_if_there(self.run.folder / METRICS)

    @property
    def ratios(self) -> Tensor | None:
        """The effective-pixel ratios under the weights that the student trained with."""
        return self.analysis.get("ratio_learned", self.analysis.get("ratio_uniform"))

    def curves(self, job: Job) -> dict[str, list[tuple[int, float]]]:
        curves: dict[str, list[tuple[int, float]]] = {}
        for row in _read_if_there(self.run.home(job) / HISTORY).get("rows", []):
            for name in row.keys() - {"step"}:
                curves.setdefault(name, []).append((row["step"], row[name]))
        return dict(sorted(curves.items()))

    @cached_property
    def gradients(self) -> dict[str, Any]:
        return _read_if_there(self.run.folder / STUDENT.name / GRADIENTS)


class Latencies:
    """Milliseconds for one image on one thread of this CPU, timed once per architecture."""

    def __init__(self) -> None:
        self._found: dict[str, float] = {}

    @torch.no_grad()
    def of(self, artifact: Artifact) -> float:
        key = json.dumps(artifact.manifest["architecture"])
        if key not in self._found:
            from fewdistill_core.deploy.latency import milliseconds_of  # onnx is slow to import

            network, threads = artifact.network(), torch.get_num_threads()
            image = torch.zeros(1, 3, network.image_size, network.image_size)
            torch.set_num_threads(1)
            try:
                self._found[key] = milliseconds_of(lambda: network.classify(image))
            finally:
                torch.set_num_threads(threads)
        return self._found[key]


def _read_if_there(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}
