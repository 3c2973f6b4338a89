"""One progress bar per stage, over all its steps."""

import sys
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from tqdm import tqdm


def progress_bar(trainer: Trainer | None, title: str, total: int, initial: int = 0, line: int = 0) -> tqdm:
    """On a terminal it moves; in a log file it adds a line now and then."""
    on_terminal = sys.stderr.isatty()
    return tqdm(
        desc=title,
        total=total,
        initial=initial,
        position=line if on_terminal else 0,
        disable=bool(trainer and not trainer.is_global_zero),
        mininterval=0.2 if on_terminal else 30,
        maxinterval=60,
        dynamic_ncols=True,
        leave=not (on_terminal and line),
    )


class Progress(Callback):
    def __init__(self, title: str, line: int = 0) -> None:
        self.title, self.line = title, line
        self.bar: tqdm | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        total = int(trainer.estimated_stepping_batches)
        self.bar = progress_bar(trainer, self.title, total, trainer.global_step, self.line)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        if self.bar is not None:
            if trainer.global_step % 10 == 0:
                self.bar.set_postfix(loss=f"{outputs['loss']:.3f}", refresh=False)
            self.bar.update()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close()

    def _close(self) -> None:
        if self.bar is not None:
            self.bar.close()
