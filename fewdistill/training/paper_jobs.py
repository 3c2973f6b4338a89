"""The paper's stages as a run's jobs. Nothing is written until every check has passed."""

import logging
import math
from collections.abc import Sequence
from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import ProgressBar
from pytorch_lightning.loggers import CSVLogger

from callbacks import Checkpoint, GradientFlow, History, Progress, SaveMerger, SaveStudent, SaveTeacher
from callbacks.checkpoint import AtomicCheckpointIO
from fewdistill.exits import on_sigterm, stop_now
from fewdistill.runs.baseline import baseline_of
from fewdistill.runs.folder import Run
from fewdistill.runs.jobs import (
    BASELINE,
    CHECKPOINT,
    EMBEDDINGS,
    FAILURE,
    LOCK,
    MERGER,
    STARTED,
    STUDENT,
    Job,
    recording_failure,
)
from fewdistill.settings.devices import accelerator_of, device_in_words, precision_of
from fewdistill.settings.overrides import Settings
from fewdistill.settings.trainer import cluster_environment, quiet_lightning, refuse_spawning
from fewdistill.training import tracking
from fewdistill.training.assembly import assemble, rehearse
from fewdistill.training.embedding import embed
from fewdistill.training.memory import keep_freed_memory
from fewdistill.training.sources import prepare_sources
from fewdistill.training.stage_cli import StageCLI
from fewdistill.training.stopping import fit_until_stopped
from fewdistill_core.artifacts import is_finished
from fewdistill_core.errors import Terminated, require
from fewdistill_core.files import claim, remove_partial_files, write_json
from fewdistill_core.seeding import derive_seed

log = logging.getLogger("fewdistill")
_VALIDATIONS = 10  # in a stage, unless the Trainer is told otherwise
_SAVERS = {"teacher": SaveTeacher, "merger": SaveMerger, "meta_distiller": SaveStudent}


class PaperJob:
    """One stage, built from the artifacts before it. `flags` and `trainer` are as for `StageCLI`."""

    def __init__(self, run: Run, job: Job, flags: Sequence[str] = (), trainer: Settings | None = None) -> None:
        self.title = job.name
        self.run, self.job = (baseline_of(run), STUDENT) if job == BASELINE else (run, job)
        self.folder = self.run.folder / self.job.name
        keep_freed_memory()
        with quiet_lightning():
            self.cli = StageCLI(self.run, self.job, flags, trainer)
        self.stage: Any = self.cli.model
        self.data, self.given = self.run.load(self.cli.datamodule), self.cli.trainer_settings
        self.run.check_all(self.data)

    @quiet_lightning()
    def fit(self, announce: bool = False, line: int = 0) -> bool:
        """Train and save it unless it is finished, and return whether this process is the first rank.

        Args:
            announce: Print the notes on the data and the device; `run` has done so already.
            line: The terminal line of the progress bar.
        """
        tracking.check_sweep(self.job, self.data)
        refuse_spawning(self.given)
        self._assemble()
        trainer = self._trainer(self._callbacks(line), self._schedule())
        self.stage.trainer = self.data.trainer = trainer
        self.stage.setup("fit")
        if not trainer.is_global_zero:
            if not is_finished(self.folder):
                self._train(trainer)
            return False
        if announce:
            for note in self.data.notes:
                log.warning(note)
            log.info(device_in_words(self.given))
        self.folder.mkdir(parents=True, exist_ok=True)
        with claim(self.folder / LOCK, str(self.folder)):
            was_told_to_stop = self._fit_alone(trainer)
        if was_told_to_stop:
            raise Terminated
        return True

    @quiet_lightning()
    def evaluate(self, command: str) -> None:
        """Print the figures of the finished stage, or of `--ckpt_path`. `command` is validate or test."""
        self._assemble()
        if command == "validate":
            require(self.data.val_dataloader(), "This run has no validation images; see data.val_share.")
        else:
            require(self.data.test_dataloader(), "This run has no test images.")
        if not self.cli.ckpt_path:
            trained = self.stage.merge if self.job == MERGER else self.stage.network.body
            trained.load_state_dict(self.run.artifact(self.job).tensors())
        trainer = self._trainer([], {"check_val_every_n_epoch": 1})
        getattr(trainer, command)(
            self.stage, datamodule=self.data, ckpt_path=self.cli.ckpt_path, verbose=self.cli.config["verbose"]
        )

    def _assemble(self) -> None:
        run, data = self.run, self.data
        if run.graph.needs_embeddings(self.job) and not run.is_done(STUDENT) and not run.is_done(EMBEDDINGS):
            # A missing teacher or a bad network must not cost the embedding's time.
            run.provenance(self.job, data)
            rehearse(run, data)
            run.save(data)
            embed(run, data, self.given)
        self.data, self._corrected_labels = assemble(run, self.job, self.stage, data)

    def _trainer(self, callbacks: list[Callback], schedule: Settings) -> Trainer:
        given = self.given
        distributed = str(given["devices"]) != "1" or given["num_nodes"] != 1
        return self.cli.instantiate_trainer(
            accelerator=accelerator_of(given),
            precision=precision_of(given),
            default_root_dir=given["default_root_dir"] or self.folder,
            logger=False if given["logger"] in (None, True) else given["logger"],  # ours needs the folder
            enable_checkpointing=bool(callbacks),  # ours takes the place of the default one
            enable_progress_bar=self._has_own_bar,
            plugins=[AtomicCheckpointIO(), *cluster_environment(distributed), *_listed(given["plugins"])],
            callbacks=[*_listed(given["callbacks"]), *callbacks],
            **schedule,
        )

    @property
    def _has_own_bar(self) -> bool:
        return any(isinstance(callback, ProgressBar) for callback in _listed(self.given["callbacks"]))

    def _schedule(self) -> Settings:
        """How long to train, and when to validate."""
        stage, given = self.stage, self.given
        schedule = {"max_epochs": stage.epochs} if stage.epochs else {"max_steps": stage.steps}
        if not len(self.data.val_dataloader()):
            return schedule | {"limit_val_batches": 0}
        if given["check_val_every_n_epoch"] or isinstance(given["val_check_interval"], int):
            return schedule
        epochs = stage.epochs or math.ceil(stage.steps / len(self.data.train_dataloader()))
        return schedule | {"check_val_every_n_epoch": max(1, epochs // _VALIDATIONS)}

    def _callbacks(self, line: int) -> list[Callback]:
        general, provenance = self.run.general, self.run.provenance(self.job, self.data)
        callbacks = [
            History(self.folder),
            Checkpoint(
                self.folder / CHECKPOINT, general.checkpoint_seconds, derive_seed(general.seed, self.job.name)
            ),
            _SAVERS[self.job.section](self.folder, provenance, in_dev_runs=True),
        ]
        if self.job != MERGER:
            callbacks.append(GradientFlow(self.folder))
        if self.given["enable_progress_bar"] is not False and not self._has_own_bar:
            callbacks.append(Progress(self.title, line))
        return callbacks

    def _fit_alone(self, trainer: Trainer) -> bool:
        """With the folder claimed. Return whether SIGTERM came too late to stop it."""
        if not (self.folder / CHECKPOINT).is_file():
            (self.folder / STARTED).unlink(missing_ok=True)  # of a job that left nothing to resume
        self.run.check_all(self.data)  # another job may have been here while we waited
        was_told_to_stop = False
        if is_finished(self.folder):
            log.info("%s is already finished.", self.folder)
        else:
            self.run.save(self.data)
            remove_partial_files(self.folder)
            (self.folder / FAILURE).unlink(missing_ok=True)
            write_json(self.folder / STARTED, self.run.provenance(self.job, self.data))
            own = [CSVLogger(self.folder, name="logs")] if self.given["logger"] in (None, True) else []
            with recording_failure(self.folder), tracking.tracked(self.run, self.job) as tracked:
                trainer.loggers = [*trainer.loggers, *own, *tracked]
                was_told_to_stop = self._train(trainer)
                require(is_finished(self.folder), f"{self.folder} is unfinished, as training took no step.")
        for spent in (CHECKPOINT, STARTED):
            (self.folder / spent).unlink(missing_ok=True)
        return was_told_to_stop

    def _train(self, trainer: Trainer) -> bool:
        checkpoint: Any = self.cli.ckpt_path
        if not checkpoint and (self.folder / CHECKPOINT).is_file():
            checkpoint = self.folder / CHECKPOINT
            log.info("Resuming %s from its checkpoint.", self.folder)
        self.stage.to(trainer.strategy.root_device)
        with on_sigterm(stop_now):
            if self.job == STUDENT:
                prepare_sources(self.stage, self.data, self.run.caches, self._corrected_labels)
            return fit_until_stopped(trainer, model=self.stage, datamodule=self.data, ckpt_path=checkpoint)


def _listed(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]
