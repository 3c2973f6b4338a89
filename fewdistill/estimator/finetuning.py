"""Fine-tuning the first network's last layers, for a budget that leaves no room for a cascade."""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from datamodules import ImageDataModule
from datamodules.loaders import Feed, TrainingBatches
from datamodules.whole_images import WholeImages
from fewdistill.estimator.teachers import Teacher, Teaching
from fewdistill.estimator.workspace import Workspace
from fewdistill.settings.estimator import StudentSettings
from fewdistill_core.batches import spread_over
from fewdistill_core.fitting.examples import Examples
from fewdistill_core.fitting.head import fit_plain, regress, share_of_training
from fewdistill_core.networks import Network
from fewdistill_core.networks.cpu_layers import adapt_layers, restore_layers
from fewdistill_core.networks.cut import Cut
from fewdistill_core.networks.head import DepthHead
from fewdistill_core.networks.layer_rates import LayerRates
from fewdistill_core.progress import in_batches
from lightning_modules.finetuner import Finetuner, Supervision

_MOST_STORED_BYTES = 10**9  # of the frozen layers' output; beyond that they run at each step


def fine_tune(
    network: Network,
    teachers: Sequence[Teacher],
    teaching: Teaching,
    examples: Examples,
    data: ImageDataModule,
    student: StudentSettings,
    workspace: Workspace,
) -> None:
    """Train its last layers, move them part of the way back to their published weights, and refit its head."""
    head = cast(DepthHead, network.head)
    published = {name: tensor.clone() for name, tensor in _layers(network).items()}
    has_more = len(examples) > len(data.splits["train"])  # unlabelled images and remixes
    remixes = (student.remixes or 0) if has_more else 0
    images, members = data.whole_images(data.image_size, has_more, remixes), data.members("train")
    if has_more:
        members = members.extended(data.unlabelled.rows, data.remixes(remixes), data.task.unknown)

    stored = _stored_layers(network, images, student, data, workspace.device)
    views = int(bool(student.views))
    feed = Feed(views=views, starts_plain=bool(views), imageless_views=int(stored is not None))
    batches = TrainingBatches(
        members, data.augmentation, data.seed, feed, lambda: finetuner.trainer, data.balance
    )
    finetuner: Finetuner = Finetuner(
        network,
        data.task,
        steps=student.steps or math.ceil((student.epochs or 0) * len(batches)),
        lr=cast(float, student.lr),
        lr_by_depth=student.lr_by_depth,
        lr_for_norms=student.lr_for_norms,
        optimizer=student.optimizer,
        weight_decay=student.weight_decay,
        supervision=_supervision(head, teachers, teaching, examples, student),
        stored=stored,
    )
    workspace.train(finetuner, batches, is_student=True)

    kept = cast(float, student.kept_share) * share_of_training(examples.classes[examples.is_counted])
    for name, tensor in _layers(network.to(workspace.device).eval()).items():
        tensor.lerp_(published[name].to(tensor), 1 - kept)
    _refit_head(finetuner, images, teaching.pseudo_labels, examples, data)
    restore_layers(network)


def _stored_layers(
    network: Network, images: WholeImages, student: StudentSettings, data: ImageDataModule, device: torch.device
) -> tuple[Cut, Tensor] | None:
    """The frozen layers' output for every image, where the steps can start from that."""
    rates = LayerRates("meta_distiller", student.lr_by_depth, student.lr_for_norms, may_freeze_all=True)
    depths, rows = rates.frozen_depths(len(network.shapes)), np.arange(len(images.names))
    cut = Cut.of(network.eval(), depths) if depths and student.views else None
    adapt_layers(network.to(device))
    if not cut or 2 * len(rows) * sum(cut.widths) > _MOST_STORED_BYTES:
        return None
    with torch.no_grad():
        return cut, torch.cat(
            [
                cut.trunk(images.at(some, device)).half().cpu()
                for some in in_batches(rows, data.images_at_once, "student")
            ]
        )


@torch.no_grad()
def _refit_head(
    finetuner: Finetuner,
    images: WholeImages,
    pseudo_labels: Tensor | None,
    examples: Examples,
    data: ImageDataModule,
) -> None:
    """Without pseudo-labels, the head stays as it was trained."""
    head = cast(DepthHead, finetuner.network.head)

    def inputs_of(some: np.ndarray) -> Tensor:
        return cast(Tensor, finetuner.outputs(some, lambda: images.at(some, head.mean.device)).embedding).cpu()

    rows = torch.cat([spread_over(part.nonzero()[:, 0]) for part in (examples.has_label, ~examples.has_label)])
    inputs = torch.cat([*map(inputs_of, in_batches(rows.numpy(), data.images_at_once, "student"))])
    if pseudo_labels is not None:
        regress(
            head.linear,
            inputs,
            data.task.for_regression(pseudo_labels[rows]),
            examples[rows].weights,
            head.penalty,
        )
    fit_plain(head, inputs.to(head.mean))


def _supervision(
    head: DepthHead,
    teachers: Sequence[Teacher],
    teaching: Teaching,
    examples: Examples,
    student: StudentSettings,
) -> Supervision:
    corrected = teaching.ensemble.corrected_labels
    if corrected is not None:
        corrected = torch.zeros(len(examples), examples.outputs).index_put((examples.is_counted,), corrected)
    own, *others = (each.embeddings.features for each in teachers)
    seeing = [
        features.vectors[:, -features.widths[-1] :].float()
        for features in others
        if len(features.vectors) == len(examples)
    ]
    embeddings = embedding_map = None
    if seeing and student.embedding:
        embeddings = torch.cat(seeing, 1)
        embeddings = (embeddings - embeddings.mean(0)) / (embeddings.std(0) + 1e-6)
        embedding_map = torch.nn.Linear(sum(head.widths), embeddings.shape[1])
        regress(
            embedding_map,
            head.standardised(own.vectors.to(head.mean.device)),
            embeddings,
            examples.weights,
            head.penalty,
        )
    return Supervision(
        corrected,
        teaching.pseudo_labels,
        student.soft_labels,
        student.temperature,
        embeddings,
        embedding_map,
        student.embedding,
    )


def _layers(network: Network) -> dict[str, Tensor]:
    state = network.body.state_dict().items()
    return {
        name: tensor
        for name, tensor in state
        if tensor.is_floating_point() and not name.startswith("depth_head.")
    }
