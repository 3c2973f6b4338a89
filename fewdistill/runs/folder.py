"""A run's folder: where each job's files are, and whether those already there fit today's settings and data."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from datamodules import ImageDataModule
from datamodules.tasks import task_labels
from fewdistill.planning.routes import planned
from fewdistill.planning.survey import embedded_sizes
from fewdistill.runs import shaping
from fewdistill.runs.commits import record_commits, recorded_commits
from fewdistill.runs.foreign_files import refuse_foreign_files
from fewdistill.runs.jobs import BASELINE, EMBEDDINGS, LOCK, MERGER, STUDENT, Job, teacher_jobs
from fewdistill.runs.mismatch import Provenance, changed_settings, refuse_mismatch, under_way
from fewdistill.runs.scoreboard import COMPARISON
from fewdistill.settings.overrides import CONFIG, Settings
from fewdistill.settings.resolve import resolve, stored_settings
from fewdistill.settings.schema import Configured, instantiate
from fewdistill_core.artifacts import Artifact, is_finished
from fewdistill_core.errors import require
from fewdistill_core.files import claim, digest_of, is_claimed, write_bytes
from fewdistill_core.networks import NetworkSpec


@dataclass
class Run(Configured):
    folder: Path
    decoded: ImageDataModule | None = field(default=None, repr=False)  # images that need not be read again
    _images: tuple[str, str | None] | None = None  # their fingerprints, once they are known

    @classmethod
    def resolve(cls, out: Path, overrides: Settings) -> "Run":
        out = out.expanduser()
        nearest = next(path for path in (out, *out.absolute().parents) if path.exists())
        require(nearest.is_dir(), f"--out is {out}, but {nearest} is a file.")
        trial = os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None
        if trial and out.name != trial:  # all of a sweep's trials are given one --out
            overrides = {"reuse": str(out)} | overrides if (out / CONFIG).is_file() else overrides
            out, overrides = out / "trials" / trial, overrides | {"baseline": False, "onnx": False}
        require(not (out / COMPARISON).exists(), f"{out} holds a comparison. Give the run another --out.")
        settings, surveyed = planned(*resolve(out, overrides))
        return cls(settings, out, surveyed)

    @classmethod
    def stored(cls, folder: Path) -> "Run":
        """A run as it was saved, whether or not its data is still there."""
        return cls(stored_settings(folder), folder)

    @cached_property
    def bases(self) -> list[Path]:
        """The run that `reuse` names, the one that it reused, and so on."""
        bases: list[Path] = []
        folder, settings = self.folder.resolve(), self.settings
        while settings.get("reuse") and (folder := (folder / settings["reuse"]).resolve()) not in bases:
            bases.append(folder)
            settings = stored_settings(folder)
        return bases

    @property
    def earlier(self) -> list[Path]:
        """The run that `--from` names, if any. It is only ever read."""
        return [Path(self.data.from_run)] if self.data.from_run else []

    @property
    def commits(self) -> dict[str, str]:
        return recorded_commits([*self.earlier, *self.bases, self.folder])

    @property
    def caches(self) -> list[Path]:
        return [folder / "cache" for folder in (*self.bases, self.folder)]

    @cached_property
    def uses_teachers(self) -> bool:
        return self.stage(STUDENT).needs_teachers

    @cached_property
    def probes_external(self) -> bool:
        student = self.stage(STUDENT)
        return bool(student.external and student.needs_probe)

    @cached_property
    def embedded_networks(self) -> list[tuple[NetworkSpec, bool]]:
        """Each with whether it is pretrained. The external network comes first."""
        student, size = self.stage(STUDENT), self.data.image_size
        external = [(student.external_spec(size), student.external_pretrained)] if self.probes_external else []
        shared = external if student.external_once else []  # otherwise it sees the student's pixels
        return external + [
            network for at, network in enumerate(self._frozen) if network not in (*shared, *self._frozen[:at])
        ]

    @property
    def teachers_networks(self) -> list[int]:
        """For each backbone of teachers that are heads, its place among `embedded_networks`."""
        last = len(self.embedded_networks) - 1
        return [last - self.embedded_networks[::-1].index(network) for network in self._frozen]

    @cached_property
    def _frozen(self) -> list[tuple[NetworkSpec, bool]]:
        teacher = self.stage(Job("teacher"))
        return [(spec, teacher.pretrained) for spec in teacher.frozen_specs()] if self.teachers else []

    @property
    def is_boosted(self) -> bool:
        return self.teacher.ensemble == "boosting"

    @property
    def teachers(self) -> list[Job]:
        return teacher_jobs(self.general.teachers)

    @property
    def jobs(self) -> list[Job]:
        """What the student needs, and the student, in order."""
        return [*self.waits_for(STUDENT), STUDENT]

    @property
    def jobs_with_baseline(self) -> list[Job]:
        return [*self.jobs, BASELINE] if self.general.baseline else self.jobs

    def inputs(self, job: Job) -> list[Job]:
        """The jobs whose artifacts this one is made from. Embeddings can be made again, and do not count."""
        if job.section == "teacher":
            return teacher_jobs(job.bag) if self.is_boosted else []
        if job == STUDENT:
            return [*self.teachers, MERGER] if self.uses_teachers and self.teachers else []
        return self.teachers if job == MERGER else []

    def waits_for(self, job: Job) -> list[Job]:
        if job == BASELINE:  # it ends by comparing the two
            return [STUDENT]
        is_wanted = self.needs_embeddings(job) and (self.is_done(EMBEDDINGS) or not self.is_done(job))
        return [EMBEDDINGS] * is_wanted + self.inputs(job)

    def needs_embeddings(self, job: Job) -> bool:
        if job == STUDENT:
            return self.probes_external or bool(self._frozen and self.uses_teachers)
        return job != EMBEDDINGS and bool(self._frozen)

    def own_trainer_settings(self) -> Settings:
        """Take out what this command gave the Trainer: one job's devices and loggers are not the run's."""
        given, stored = self.settings["trainer"], map(stored_settings, (self.folder, *self.bases))
        self.settings["trainer"] = next(filter(None, stored), {}).get("trainer", {})
        return given

    def stage(self, job: Job) -> Any:
        return instantiate(job.section, self.settings[job.section])

    def load_data(self) -> ImageDataModule:
        return self.load(self.new_data())

    def load(self, data: ImageDataModule) -> ImageDataModule:
        will_embed = self.needs_embeddings(STUDENT) and not self.is_done(EMBEDDINGS)
        data.load(self.caches, embedded_sizes(self) if will_embed else (), self.decoded)
        self.decoded = data
        return data

    def home(self, job: Job) -> Path:
        """Its own folder, unless a reused run has that teacher or merger with the same settings."""
        usual = self.folder / job.folder
        if job == EMBEDDINGS:
            return next(
                filter(self._has_current_embeddings, (usual, *(base / job.name for base in self.bases))), usual
            )
        if job in (STUDENT, BASELINE) or is_finished(usual):
            return usual
        for folder in filter(is_finished, (base / job.name for base in self.bases)):
            theirs = Artifact.open(folder, job.kind).manifest["settings"]
            # The images are compared by fingerprint; other sizes, batches or augmentation reach later stages.
            if all(key.startswith(("data.", "trainer.")) for key in self._changed(job, theirs)):
                return folder
        return usual

    def is_done(self, job: Job) -> bool:
        return (self._has_current_embeddings if job == EMBEDDINGS else is_finished)(self.home(job))

    def has_changed(self, job: Job) -> bool:
        """Whether a finished job was trained under other settings than today's."""
        return bool(self._changed(job, self.artifact(job).manifest["settings"]))

    def artifact(self, job: Job) -> Artifact:
        require(
            self.is_done(job),
            f"{self.folder / job.name} is not finished. "
            f"Run `fewdistill {' '.join(job.arguments(str(self.folder)))}` first"
            + (", or give the number of finished teachers as --teachers." if job.section == "teacher" else "."),
        )
        return Artifact.open(self.home(job), job.kind)

    def provenance(self, job: Job, data: ImageDataModule) -> dict[str, Any]:
        """All that a job's result depends on."""
        return self._provenance(job, data, self.inputs(job))

    def check(self, job: Job, data: ImageDataModule) -> None:
        """Refuse an artifact or a checkpoint that was made from anything else than this run would use."""
        if is_finished(folder := self.home(job)):
            (artifact := self.artifact(job)).check_sizes()
            made: Provenance | None = artifact.manifest
        else:
            made = under_way(folder)
        if made:
            wanted = self._provenance(job, data, filter(self.is_done, self.inputs(job)))
            refuse_mismatch(folder, made, wanted, is_own=folder == self.folder / job.name)

    def check_all(self, data: ImageDataModule) -> None:
        refuse_foreign_files(self.folder)
        self._images = (self._fingerprint(data), data.unlabelled_fingerprint)
        for job in [*self.teachers, MERGER, STUDENT]:
            self.check(job, data)

    @contextmanager
    def claimed(self, data: ImageDataModule) -> Iterator[None]:
        """Save the settings, and keep other commands from changing them until the block ends."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with claim(self.folder / LOCK, str(self.folder)):
            self.check_all(data)  # another command may have been here while we waited
            self._write_config()
            self.save(data)
            yield

    def save(self, data: ImageDataModule) -> None:
        if stored_settings(self.folder) != self.settings:
            require(
                not is_claimed(self.folder / LOCK),
                f"`fewdistill run` is at work in {self.folder}, under other settings. "
                "Nothing was changed. Wait for it, or choose another --out.",
            )
            self._write_config()
        data.keep(self.folder / "cache")
        data.corrections.keep(self.folder)
        record_commits(self, self.folder, self.commits)

    def _write_config(self) -> None:
        if stored_settings(self.folder) != self.settings:
            content = yaml.safe_dump(self.settings, sort_keys=False, allow_unicode=True)
            write_bytes(self.folder / CONFIG, content.encode(errors="backslashreplace"))

    def _has_current_embeddings(self, folder: Path) -> bool:
        """Others are not refused, as a stage's artifact is: the job makes them again from what still holds."""
        if not is_finished(folder):
            return False
        made = Artifact.open(folder, EMBEDDINGS.kind).manifest
        same_images = self._images in (None, (made["data_fingerprint"], made["unlabelled_fingerprint"]))
        return same_images and not self._changed(EMBEDDINGS, made["settings"])

    def _fingerprint(self, data: ImageDataModule) -> str:
        """A manifest's further columns count only where the teachers learn them."""
        if tasks := self.teacher.tasks:
            labels, _ = task_labels(data.splits["train"], data.class_names, tasks)
            return digest_of(data.fingerprint, labels.tolist())
        return data.fingerprint

    def _settings_of(self, job: Job) -> Settings:
        if job == EMBEDDINGS:
            return shaping.of_embeddings(self.settings, self.probes_external, self._frozen)
        return shaping.of_stage(self.settings, job, self.inputs(job))

    def _changed(self, job: Job, earlier: Settings) -> dict[str, str]:
        return changed_settings(earlier, self._settings_of(job))

    def _provenance(self, job: Job, data: ImageDataModule, inputs: Iterable[Job]) -> dict[str, Any]:
        return {
            "classes": data.outputs,
            "data_fingerprint": self._fingerprint(data),
            "unlabelled_fingerprint": None if job.section == "teacher" else data.unlabelled_fingerprint,
            "made_from": {earlier.name: self.artifact(earlier).digest for earlier in inputs},
            "settings": self._settings_of(job),
        }
