"""What a student gains by passing its least sure images to the external network, and the gate for a budget."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from datamodules import ImageDataModule
from fewdistill_core.answers import Answers
from fewdistill_core.artifacts import CROSS_VALIDATED
from fewdistill_core.batches import spread_over
from fewdistill_core.features.extraction import Features
from fewdistill_core.fitting.gate import SHARES, Gate, held_out_on_altered, safe_share
from fewdistill_core.fitting.probe import FittedProbe
from fewdistill_core.networks import Network
from fewdistill_core.tasks.task import calibrated, uncalibrated

log = logging.getLogger("fewdistill")
_CHECKED = 200  # training images, on which the shipped form is compared with the one that was fitted
_INT8_HOLDS = 1.15  # times the held-out loss
_PAYS = 0.97  # of the student's held-out loss, which the two together must get below


class Budget(NamedTuple):
    mean_ms: float
    max_ms: float | None
    max_mb: float | None


@dataclass(frozen=True)
class Fallback:
    """The external network. Its features start with the training images, and end with the held-out ones."""

    fitted: FittedProbe
    features: Features
    network: Callable[[], Network]
    budget: Budget | None


class PassingOn:
    def __init__(
        self,
        fallback: Fallback,
        data: ImageDataModule,
        saved: Mapping[str, Tensor],
        calibration: Mapping[str, Any],
    ) -> None:
        """`saved` are the student's predictions, with cross-validated ones."""
        self._fallback, self._data, self._calibration = fallback, data, calibration
        self._rows = saved[f"{CROSS_VALIDATED}_rows"]
        stored = {split: Answers.stored(saved, split) for split in (CROSS_VALIDATED, "val", "test")}
        self._first = {
            split: replace(answers, logits=calibrated(answers.logits, calibration))
            for split, answers in stored.items()
            if len(answers)
        }
        vectors, sizes = fallback.features.vectors, [len(stored["val"]), len(stored["test"])]
        val, test = fallback.fitted.probe(vectors[len(vectors) - sum(sizes) :].float()).split(sizes)
        counted = torch.searchsorted(torch.tensor(data.splits["train"].counted), self._rows)
        self._second = {CROSS_VALIDATED: fallback.fitted.held_out[counted], "val": val, "test": test}
        held_out = self._first[CROSS_VALIDATED]
        self._says, self._loss = data.task.says(
            [held_out.logits, self._second[CROSS_VALIDATED]], held_out.targets
        )

    def curves(self) -> dict[str, list[float | None]]:
        """By split, the task's figure at each of the `SHARES`."""
        task = self._data.task
        return {
            split: [
                task.metrics(self._gated(split, self._gate(split, share)), "").get(f"_{task.figure}")
                for share in SHARES
            ]
            for split in self._first
        }

    def within_budget(self, student: Network) -> tuple[dict[str, Any], bytes, dict[str, Tensor]] | None:
        """The manifest's entry, the second network and the pair's predictions; None where it does not pay."""
        from fewdistill_core.deploy.latency import measured_cost  # onnx is slow to import

        if not (budget := self._fallback.budget):
            return None
        held_out = self._first[CROSS_VALIDATED]
        if self._loss > _PAYS * self._data.task.says([held_out.logits], held_out.targets)[1]:
            log.info("Held out, the external network adds nothing to the student, which answers alone.")
            return None
        first, (content, second, is_int8) = measured_cost(student), self._second_network()
        share = safe_share((budget.mean_ms - first.ms) / second.ms, len(held_out))
        if (
            not share
            or first.ms + second.ms > (budget.max_ms or np.inf)
            or first.mb + second.mb > (budget.max_mb or np.inf)
        ):
            log.info("At %.0f ms and %.0f MB, the external network does not fit beside the student.", *second)
            return None
        gate, predictions = self._gate(CROSS_VALIDATED, share), dict[str, Tensor]()
        for split in self._first:  # passed images are answered by what is shipped
            passed = self._unsureness(split) > gate.unsureness
            self._second[split][passed] = (
                self._held_out(content, passed)
                if split == CROSS_VALIDATED
                else self._answered(content, self._data.splits[split].rows[passed.numpy()])
            )
        if self._loss_of(self._gated(CROSS_VALIDATED, gate).logits) >= self._loss_of(held_out.logits):
            log.info(
                "On the student's pixels, the external network adds nothing, so the student answers alone."
            )
            return None
        for split in self._first:
            answers = self._gated(split, gate)
            predictions |= replace(answers, logits=uncalibrated(answers.logits, self._calibration)).tensors(
                split
            )
        costs = {"share": share, "ms": [first.ms, second.ms], "mb": [first.mb, second.mb], "int8": is_int8}
        return asdict(gate) | costs, content, predictions

    def _second_network(self) -> tuple[bytes, Any, bool]:
        """In int8, unless that would spoil its held-out answers."""
        from fewdistill_core.deploy.latency import cost_of
        from fewdistill_core.deploy.onnx_file import to_onnx
        from fewdistill_core.deploy.quantising import with_activations
        from fewdistill_core.deploy.second_network import Probed

        data, some = self._data, spread_over(torch.arange(len(self._rows)), _CHECKED)
        plain = to_onnx(
            Probed(self._fallback.network(), self._fallback.fitted.probe, data.image_size), data.image_size
        )
        small = with_activations(plain, data.store.pixels[data.splits["train"].rows[self._rows[some].numpy()]])
        loss = self._loss_of(self._held_out(small.SerializeToString(), some), some)

        def holds(logits: Tensor) -> bool:
            return loss <= _INT8_HOLDS * self._loss_of(logits, some) + 0.01

        # What the student's smaller input costs is no fault of int8.
        is_int8 = holds(self._second[CROSS_VALIDATED][some]) or holds(
            self._held_out(plain.SerializeToString(), some)
        )
        model = small if is_int8 else plain
        return model.SerializeToString(), cost_of(model, data.image_size), is_int8

    def _held_out(self, content: bytes, some: Tensor) -> Tensor:
        """The cross-validated answers, as that file would give them."""
        rows, (probe, _) = self._rows[some], self._fallback.fitted
        shipped = self._answered(content, self._data.splits["train"].rows[rows.numpy()])
        fitted = probe(self._fallback.features.vectors[rows].float())
        return held_out_on_altered(self._second[CROSS_VALIDATED][some], fitted, shipped)

    def _loss_of(self, logits: Tensor, some: Tensor | slice = slice(None)) -> float:
        return self._data.task.losses(logits, self._first[CROSS_VALIDATED].targets[some])[0].mean().item()

    def _answered(self, content: bytes, rows: np.ndarray) -> Tensor:
        from fewdistill_core.deploy.light import as_inputs, session_of

        session, pixels = session_of(content), self._data.store.pixels
        logits = [session.run(None, as_inputs(pixels[row][None]))[0] for row in rows]
        return torch.tensor(np.array(logits, np.float32)).view(-1, len(self._data.outputs))

    def _unsureness(self, split: str) -> Tensor:
        return self._data.task.unsureness(self._data.task.decide(self._first[split].logits))

    def _gate(self, split: str, share: float) -> Gate:
        return Gate.passing(share, self._unsureness(split), self._says)

    def _gated(self, split: str, gate: Gate) -> Answers:
        first, passed = self._first[split], self._unsureness(split) > gate.unsureness
        logits = gate.joined(first.logits, self._second[split]).where(passed[:, None], first.logits)
        return replace(first, logits=logits, hits=self._data.task.hits(logits, first.targets))
