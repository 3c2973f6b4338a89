"""Better answers for unlabelled images, from where those images gather."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fewdistill_core.seeding import seeded

LABELLED_WEIGHT = 3.0  # of a labelled image in a regression, against one that is only answered
_ROUNDS = 8
_SHARPNESS = 1.5  # of the answers that a round learns from
_KEPT = 0.2  # of the first answers, in every round's
_PENALTY = 0.5
_DIRECTIONS = 256
_SCARCE, _PLENTY = 0.4, 0.8  # of an even share of the pile
_LONELIEST = 0.02  # the share of labelled images that are as far from the others as a stranger is


def is_worth_self_training(unlabelled: int, labelled: int) -> bool:
    """A small pile says less of where images gather than the labelled ones do."""
    return unlabelled >= labelled


def joined_directions(embeddings: Sequence[Tensor], classes: int) -> Tensor:
    """The main directions of several networks' standardised embeddings, each network counting equally."""
    joined = torch.cat([F.normalize(own) for own in embeddings], 1) / len(embeddings) ** 0.5
    with seeded(0, "main directions"):
        vectors, lengths, _ = torch.pca_lowrank(joined, min(max(_DIRECTIONS, 2 * classes), *joined.shape))
    return vectors * lengths


def self_trained(logits: Tensor, features: Tensor, labelled: Tensor, targets: Tensor, pile: Tensor) -> Tensor:
    """`logits` for every image, after a ridge regression has learnt from its own answers several times over.

    It is fitted to the `labelled` rows' `targets`, and to those rows of `pile` that are like some of them.
    Every class weighs the same in it, or a common one would swallow the others.
    """
    pile = pile[_are_akin(features[pile], features[labelled])]
    rows = torch.cat([labelled, pile])
    usual = torch.ones(len(rows))
    usual[: len(labelled)] = LABELLED_WEIGHT
    found = first = logits - logits.mean(1, keepdim=True)
    for _ in range(_ROUNDS):
        wanted = torch.cat([targets, (_SHARPNESS * found[pile]).softmax(1)])
        weights = usual * (wanted @ (1 / (usual @ wanted).clamp(min=1)))
        weights *= usual.sum() / weights.sum()
        centred = features - weights @ features[rows] / weights.sum()
        weighted = centred[rows] * weights[:, None]
        gram = weighted.T @ centred[rows] + _PENALTY * torch.eye(features.shape[1])
        scores = centred @ torch.linalg.solve(gram, weighted.T @ wanted)
        found = (scores * first[rows].std() / (scores[rows].std() + 1e-12)).lerp(first, _KEPT)
    return found + _scarcity(found[pile]) * (_log_odds(first) - _log_odds(found))


def _scarcity(pile: Tensor) -> Tensor:
    """By class, from 0 to 1. A class of which the pile has few keeps its first odds.

    The pile's classes would spread over its ground, or their stray images would draw it towards more of them.
    """
    counts = pile.argmax(1).bincount(minlength=pile.shape[1])
    return ((_PLENTY - counts / counts.float().mean().clamp(min=1e-6)) / (_PLENTY - _SCARCE)).clamp(0, 1)


def _log_odds(logits: Tensor) -> Tensor:
    return logits.double().softmax(1).logit(1e-15).float()


def _are_akin(pile: Tensor, labelled: Tensor) -> Tensor:
    pile, labelled = F.normalize(pile), F.normalize(labelled)
    least = (labelled @ labelled.T).fill_diagonal_(-1).amax(1).quantile(_LONELIEST)
    return torch.cat([(part @ labelled.T).amax(1) for part in pile.split(4096)]) >= least
