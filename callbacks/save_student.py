"""Freeze the student, with all that its users need to judge its answers."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor

from callbacks.analysis import ANALYSIS, record_analysis
from callbacks.save_artifact import SaveClassifier, Tensors, agree_on_buffers
from datamodules import ImageDataModule
from datamodules.shortcuts import shortcuts_in
from datamodules.splits import seen_images
from fewdistill_core.answers import Answers
from fewdistill_core.artifacts import CROSS_VALIDATED, headline_split
from fewdistill_core.deploy.familiarity import FAMILIARITY, Familiarity, contrasts, signatures
from fewdistill_core.images.augment import centre_of
from fewdistill_core.judging import verdict_on
from lightning_modules import MetaDistiller
from lightning_modules.stage import Classifier, Stage

_ROUNDING = 1e-6
_REFERENCES, _LEAST_PER_CLASS = 1000, 10  # training images by which others are judged familiar


class SaveStudent(SaveClassifier):
    """Keeps the weights that validated best where there are validation images, and else the last."""

    def __init__(self, folder: Path, data: ImageDataModule, provenance: Mapping[str, Any]) -> None:
        super().__init__(folder, data, provenance)
        self.best: dict[str, Any] | None = None

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            accuracy = trainer.callback_metrics["student/val_accuracy"].item()
            if self.best is None or accuracy >= self.best["accuracy"]:
                weights = cast(Classifier, pl_module).network.state_dict()
                self.best = {
                    "accuracy": accuracy,
                    "weights": {k: v.to("cpu", copy=True) for k, v in weights.items()},
                }

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best = state_dict["best"]

    def contents(self, trainer: Trainer, stage: Stage) -> tuple[dict[str, Any], dict[str, Tensors]]:
        student = cast(Classifier, stage)
        agree_on_buffers(trainer, student)
        cast(MetaDistiller, stage).finish()
        if self.best:
            last = self._predict(trainer, student, "val")
            if Answers.stored(last, "val").accuracy.value < self.best["accuracy"] - _ROUNDING:
                student.network.load_state_dict(self.best["weights"])
        predictions = self._predict(trainer, student, "val", "test")
        entries, files = self._describe(student, predictions)
        distiller = cast(MetaDistiller, stage)
        if held_out := distiller.probe_start and distiller.probe_start.held_out:
            rows, train = held_out.rows, self.data.splits["train"]
            answers = replace(train.answers(torch.zeros(len(train), 0))[rows], logits=held_out.logits)
            predictions |= answers.tensors(CROSS_VALIDATED) | {f"{CROSS_VALIDATED}_rows": rows}
            entries["images"][CROSS_VALIDATED] = len(answers)
            entries["metrics"] |= answers.metrics(CROSS_VALIDATED)
        shortcuts = shortcuts_in(self.data.store, self.data.splits["train"], self.data.class_names)
        entries |= verdict_on(predictions, self.data.class_names, list(shortcuts)).entries()
        judge = CROSS_VALIDATED if held_out and not entries["images"]["val"] else "val"
        entries["temperature"] = Answers.stored(predictions, judge).temperature()
        entries["corrections"] = self._corrections(distiller.judgement.beliefs)
        files[FAMILIARITY] = self._familiarity(student).tensors()
        if not self.data.reader.by_file:  # format version 1 hashes images in another way
            pile = {"unlabelled": self.data.unlabelled} if self.data.feed.unlabelled else {}
            files |= seen_images(self.data.store, self.data.splits | pile).files()
        for split in ("val", "test") if student.network.head else ():
            plain = self.data.splits[split].answers(predictions[f"{split}_plain_logits"])
            entries["metrics"] |= plain.metrics(f"plain_{split}")
        weighing = distiller.guidance.weighing
        entries["unlabelled_images"] = len(self.data.unlabelled) if self.data.feed.unlabelled else 0
        entries["sources"] = {
            name: {
                "held_out_accuracy": accuracy,
                "trust": weighing.trust[name],
                "share_of_steps": distiller.syllabus.share_of_steps(name),
            }
            for name, accuracy in weighing.accuracy.items()
        }
        if trainer.is_global_zero:
            # It holds users' pictures, so it stays out of the folder that they deploy.
            record_analysis(
                self.folder.parent / ANALYSIS, distiller, self.data, predictions, headline_split(entries)
            )
        return entries, files

    def _corrections(self, beliefs: Tensor | None) -> dict[str, float] | None:
        if beliefs is None:
            return None
        rows = beliefs.any(1).nonzero()[:, 0]
        beliefs, labels = beliefs[rows].cpu(), torch.from_numpy(self.data.splits["train"].labels)[rows.cpu()]
        return {
            "wrong_share": 1 - beliefs.gather(1, labels[:, None]).mean().item(),
            "overruled": int((beliefs.argmax(1) != labels).sum()),
        }

    @torch.no_grad()
    def _familiarity(self, student: Classifier) -> Familiarity:
        data, train = self.data, self.data.splits["train"]
        chosen = train.first_of_each(
            range(student.classes), max(_LEAST_PER_CLASS, _REFERENCES // student.classes)
        )
        found, whole = [], data.whole_images(data.image_size)
        for part in torch.tensor(chosen).split(data.batch_size):
            images = centre_of(whole.at(part.numpy()).to(student.network.mean), data.centre_crop)
            found.append((signatures(student.network(images).maps).cpu(), contrasts(images).cpu()))
        references, contrast = map(torch.cat, zip(*found, strict=True))
        return Familiarity.of(references, contrast, torch.tensor(train.groups[chosen]))
