"""The networks that can follow the first in a cascade: frozen ones, and one that is trained whole."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from datamodules import ImageDataModule
from datamodules.loaders import Feed, TrainingBatches
from datamodules.splits import Split
from datamodules.whole_images import WholeImages
from fewdistill.estimator.candidates import listed, shipped
from fewdistill.estimator.frozen import FrozenNetwork
from fewdistill.estimator.teachers import Teacher
from fewdistill.estimator.trials import Trial
from fewdistill.estimator.workspace import Workspace
from fewdistill_core.answers import Answers
from fewdistill_core.budget import Cost
from fewdistill_core.fitting.calibration import calibrating_factors
from fewdistill_core.fitting.distillation import OutOfFold
from fewdistill_core.fitting.ensemble import weighted_sum
from fewdistill_core.fitting.folds import folds_of, groups_per_class
from fewdistill_core.images.augment import Augmentation
from fewdistill_core.networks import Network, NetworkSpec, build_network, freeze
from fewdistill_core.networks.head import DepthHead
from fewdistill_core.seeding import seeded
from lightning_modules.finetuner import Finetuner

log = logging.getLogger("fewdistill")

_CONFUSED, _LEAST_IMAGES = 0.18, 10  # the share of two classes' images that swap places, and the images of each
_FOLDS, _STEPS, _BATCH, _RATE = 3, 80, 16, 1e-3
_EMPHASIS = 3  # times as often as the others, the confused classes are shown


@dataclass(frozen=True)
class LaterNetwork:
    """A candidate for a later stage of the cascade."""

    title: str
    held_out: Callable[[Tensor], Tensor]  # calibrated logits, by place among the cross-validated images
    listed_cost: Cost | None  # in the shipped table
    logits: Callable[[Split, np.ndarray], Tensor]  # for some of a split's images
    measured_cost: Callable[[], Cost]
    onnx: Callable[[], bytes]
    is_at_hand: Tensor | None = None  # the places whose `held_out` needs no further embedding; None for all


def frozen_stages(
    teachers: Sequence[Teacher],
    heads: Sequence[DepthHead],
    held_out: OutOfFold,
    data: ImageDataModule,
    workspace: Workspace,
) -> list[LaterNetwork]:
    """Each network after the first, with its head."""
    _, *later = zip(teachers, heads, held_out.logits, strict=True)
    return [
        frozen_stage(teacher.network, head, logits.__getitem__, data, workspace)
        for teacher, head, logits in later
    ]


def frozen_stage(
    network: FrozenNetwork,
    head: DepthHead,
    held_out: Callable[[Tensor], Tensor],
    data: ImageDataModule,
    workspace: Workspace,
    is_at_hand: Tensor | None = None,
) -> LaterNetwork:
    name = network.spec.network.name

    @torch.no_grad()
    def logits(split: Split, positions: np.ndarray) -> Tensor:
        images = WholeImages(data.store, split.images, network.input_size, data.reader)
        return head.logits(workspace.embed(network, images, positions).vectors)

    def as_onnx() -> bytes:
        import onnx  # it is slow to import

        from fewdistill_core.deploy.onnx_cascade import with_linear_head

        return with_linear_head(onnx.load_from_string(network.onnx), **head.folded()).SerializeToString()

    costs = [Cost(row.ms, row.mb) for row in listed(name, int8=True) if row.is_later]
    return LaterNetwork(
        name.partition(".")[0], held_out, next(iter(costs), None), logits, network.cost, as_onnx, is_at_hand
    )


def trained_stages(held_out: OutOfFold, data: ImageDataModule, workspace: Workspace) -> list[LaterNetwork]:
    """A small network trained whole, if a trial shows that it parts two classes that the others confuse."""
    if not (data.task.has_classes and len(rows := held_out.rows)):
        return []
    known = data.splits["train"].examples()
    weights, _ = data.task.says(held_out.logits, known.targets[rows])
    frozen = data.splits["train"].among(rows.numpy()).answers(weighted_sum(held_out.logits, weights))
    pair = _most_confused(frozen)
    if pair is None or groups_per_class(frozen.labels, known.groups[rows])[pair].min() < _FOLDS:
        return []
    candidate, train = shipped().trained, data.splits["train"]
    log.info(
        "The frozen networks confuse %s and %s, so a small network is trained as a trial.",
        *(data.outputs[n] for n in pair),
    )
    logits, in_pair = torch.zeros_like(frozen.logits), torch.isin(frozen.labels, pair)
    for number, (answered, withheld) in enumerate(folds_of(frozen.labels, known.groups[rows], _FOLDS)):
        kept = train.counted[~np.isin(known.groups[train.counted], known.groups[rows[withheld]])]
        logits[answered] = _logits(_trained(kept, pair, data, workspace), train, rows[answered].numpy(), data)
        if (
            number == 0
            and (answered & in_pair).any()
            and not _tells_apart(logits[answered & in_pair], frozen[answered & in_pair], pair)
        ):
            log.info("It does no better, and is left out.")
            return []
    if not _tells_apart(logits[in_pair], frozen[in_pair], pair, clearly=True):
        log.info("It does not do clearly better, and is left out.")
        return []
    (scale,), _ = calibrating_factors([logits[in_pair][:, pair]], (frozen.labels[in_pair] == pair[1]).long())
    network, within_pair = (
        _trained(train.counted, pair, data, workspace),
        _WithinPair(pair, len(data.outputs), scale),
    )

    def as_onnx() -> bytes:
        from fewdistill_core.deploy.onnx_file import stage_to_onnx

        return stage_to_onnx(network.cpu(), data.image_size, within_pair).SerializeToString()

    cost = Cost(candidate.ms, candidate.mb)
    stage = LaterNetwork(
        title=f"a trained {candidate.name.partition('.')[0]}",
        held_out=lambda places: within_pair(logits[places]),
        listed_cost=cost,
        logits=lambda split, positions: within_pair(_logits(network, split, positions, data)),
        measured_cost=lambda: cost,
        onnx=as_onnx,
    )
    return [stage]


class _WithinPair(nn.Module):
    """Keeps only what logits say between two classes, as the frozen networks know the others better."""

    def __init__(self, pair: Tensor, classes: int, scale: float) -> None:
        super().__init__()
        self.places, self.scale = F.one_hot(pair, classes).float(), scale

    def forward(self, logits: Tensor) -> Tensor:
        return ((self.scale * logits @ self.places.T).log_softmax(1) + math.log(2)) @ self.places


def _most_confused(answers: Answers) -> Tensor | None:
    matrix, sizes = answers.confusion, answers.confusion.sum(1)
    swapped = ((matrix + matrix.T) / (sizes + sizes[:, None]).clamp(min=1)).fill_diagonal_(0)
    swapped *= (sizes >= _LEAST_IMAGES) & (sizes[:, None] >= _LEAST_IMAGES)
    return torch.tensor(divmod(int(swapped.argmax()), len(sizes))) if swapped.max() >= _CONFUSED else None


def _tells_apart(logits: Tensor, frozen: Answers, pair: Tensor, clearly: bool = False) -> bool:
    """Whether those logits choose better between the two classes than the frozen networks' do."""
    labels = (frozen.labels == pair[1]).long()
    ours, theirs = (
        Answers.of(calibrating_factors([own[:, pair]], labels)[0][0] * own[:, pair], labels)
        for own in (logits, frozen.logits)
    )
    if not clearly:
        return ours.accuracy.value >= theirs.accuracy.value
    return Trial(shipped().trained, ours).clearly_beats(Trial(shipped().first, theirs))


def _trained(positions: np.ndarray, pair: Tensor, data: ImageDataModule, workspace: Workspace) -> Network:
    candidate, members = shipped().trained, data.members("train")
    times = np.where(np.isin(members.classes[positions], pair.numpy()), _EMPHASIS, 1)
    members = replace(members, members=positions.repeat(times), batch_size=_BATCH)
    augmentation = Augmentation(1, False, data.augmentation.colour_jitter, False, data.augmentation.warp)
    with seeded(data.seed, "trained stage"):
        network = build_network(NetworkSpec(candidate.name, len(data.outputs), candidate.size), pretrained=True)
        finetuner = Finetuner(network, data.task, _STEPS * (1 if len(positions) < 400 else 3), _RATE)
        batches = TrainingBatches(
            members, augmentation, data.seed, Feed("trained stage"), lambda: finetuner.trainer
        )
        workspace.train(finetuner, batches, is_student=False)
    return freeze(network).to(workspace.device)


@torch.no_grad()
def _logits(network: Network, split: Split, positions: np.ndarray, data: ImageDataModule) -> Tensor:
    batches = WholeImages(data.store, split.images, data.image_size, data.reader).batches(
        positions, data.images_at_once, network.mean.device
    )
    return torch.cat([network.classify(images).cpu() for images in batches])
