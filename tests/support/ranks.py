from pathlib import Path

import torch
from pytorch_lightning import Callback

from fewdistill_core.meta.guidance import Guidance, Syllabus
from fewdistill_core.sources.weighing import Weighing


class DistrustTeachers(Callback):
    def on_train_batch_start(self, trainer, module, *_):
        shares = {"merged": 0, "external": 1}
        module.syllabus = Syllabus({0: Guidance.of(list(module.sources.values()), Weighing(shares, shares))})


class SaveEachRank(Callback):
    def __init__(self, folder: str):
        self.folder = Path(folder)

    def on_train_start(self, trainer, module):
        self.first = {name: value.clone() for name, value in module.named_parameters()}

    def on_train_end(self, trainer, module):
        torch.save((self.first, dict(module.named_parameters())), self.folder / f"rank{trainer.global_rank}.pt")
