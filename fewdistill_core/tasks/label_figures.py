"""Precision and recall label by label, and the verdict that they support."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fewdistill_core.answers import Answers, Share
from fewdistill_core.artifacts import CROSS_VALIDATED
from fewdistill_core.errors import some
from fewdistill_core.spreadsheet import as_table
from fewdistill_core.tasks.judging import TITLES
from fewdistill_core.verdict import Reason

_RESAMPLES, _ENDS = 200, torch.tensor([0.025, 0.975]).double()
_CLEAR = 0.25  # of the way from chance to faultless, which the whole interval must pass
_HARDLY_FOUND, _ENOUGH_TO_MISS = 0.1, 3
_MORE = "Run `fewdistill audit` on the labels, and label more images. If what matters is small, crop to it."


def average_precisions(answers: Answers, weights: Tensor | None = None) -> Tensor:
    """By label, over the images where it is known; NaN unless it is both present and absent there."""
    ranked, order = answers.logits.T.sort(descending=True)
    targets, weights = (
        answers.targets.T.gather(1, order),
        (answers.votes if weights is None else weights)[order],
    )
    present, known = weights * (targets == 1), weights * (targets >= 0)
    ends = torch.searchsorted(-ranked.contiguous(), -ranked.contiguous(), right=True) - 1  # ties share a rank
    precisions = (present.cumsum(1) / known.cumsum(1).clamp(min=1e-12)).gather(1, ends)
    return ((present * precisions).sum(1) / present.sum(1)).where(present.sum(1) < known.sum(1), torch.nan)


def mean_average_precision(answers: Answers) -> Share | None:
    if not len(answers) or math.isnan(value := average_precisions(answers).nanmean().item()):
        return None
    low, high = _resampled(answers).quantile(_ENDS).tolist()
    # Faultless answers leave no spread, and prove no more than so many images can.
    return Share(value, min(low, value, 1 - 3 / (len(answers.groups.unique()) + 3)), max(high, value))


def compared(ours: Answers, their_logits: Tensor) -> dict[str, Any]:
    """Nothing where no label can be judged."""
    theirs = replace(ours, logits=their_logits)
    if not their_logits.numel() or not (mine := mean_average_precision(ours)):
        return {}
    rival, interval = (
        average_precisions(theirs).nanmean().item(),
        (_resampled(ours) - _resampled(theirs)).quantile(_ENDS),
    )
    return {
        "labels": their_logits.shape[1],
        "own": mine.value,
        "theirs": rival,
        "gain": mine.value - rival,
        "gain_interval": interval.tolist(),
    }


def _resampled(answers: Answers) -> Tensor:
    """The mean under fixed random weights of the groups, as in the Bayesian bootstrap."""
    groups, random = answers.groups.unique(return_inverse=True)[1], torch.Generator().manual_seed(0)
    draws = torch.empty(_RESAMPLES, int(groups.max()) + 1).exponential_(generator=random)
    return torch.stack([average_precisions(answers, answers.votes * draw[groups]).nanmean() for draw in draws])


def worst_cells(answers: Answers, thresholds: list[float], most: int) -> tuple[Tensor, Tensor]:
    """Images, each with the label that is furthest on the wrong side of its threshold."""
    signs = (1 - 2 * answers.targets) * (answers.targets >= 0)
    errors, labels = (signs * (answers.logits - torch.tensor(thresholds).logit())).max(1)
    worst = errors.argsort(descending=True, stable=True)[: min(most, int((errors > 0).sum()))]
    return worst, labels[worst]


def figures_of(answers: Answers, names: Sequence[str], thresholds: Sequence[float]) -> dict[str, Any]:
    """From calibrated logits. A figure is None without the images that it needs."""
    is_given, votes = answers.logits.sigmoid() >= torch.tensor(thresholds), answers.votes
    is_present = answers.targets == 1
    right, given, present = (
        votes @ cells.double()
        for cells in (is_given & is_present, is_given & (answers.targets >= 0), is_present)
    )
    f1 = (2 * right / (given + present)).where(present > 0, torch.nan)
    columns = {
        "precision": right / given,
        "recall": right / present,
        "f1": f1,
        "average_precision": average_precisions(answers),
    }
    overall = mean_average_precision(answers)
    return {
        "images": len(answers),
        "mean_average_precision": overall and overall.value,
        "mean_average_precision_interval": overall and overall[1:],
        "macro_f1": _or_none(f1.nanmean()),
        "labels": [
            {"name": name, "images": int(is_present[:, at].sum()), "threshold": thresholds[at]}
            | {key: _or_none(values[at]) for key, values in columns.items()}
            for at, name in enumerate(names)
        ],
    }


def in_words(figures: Mapping[str, Any], title: str) -> list[str]:
    headings = ["label", "images", "threshold", "precision", "recall", "average precision"]
    rows = [
        [
            row["name"],
            row["images"],
            f"{row['threshold']:.2f}",
            row["precision"],
            row["recall"],
            row["average_precision"],
        ]
        for row in figures["labels"]
    ]
    if figures["mean_average_precision"] is None:
        return [f"No label is both present and absent in {title}.", as_table(headings, rows)]
    overall = Share(figures["mean_average_precision"], *figures["mean_average_precision_interval"])
    return [
        f"On {title}, mean average precision is {overall}, and macro F1 is {figures['macro_f1']:.1%}.",
        as_table(headings, rows),
    ]


def reasons_from(splits: Mapping[str, Answers], names: Sequence[str]) -> Iterator[Reason]:
    scored = ((title, answers, mean_average_precision(answers)) for title, answers in splits.items())
    title, answers, overall = next((each for each in scored if each[2]), ("", None, None))
    if not (answers and overall):
        yield Reason("doubtful", "No label had images to hold out, so nothing shows that it works.", _MORE)
        return
    precisions, present, known = (
        average_precisions(answers),
        (answers.targets == 1).sum(0),
        (answers.targets >= 0).sum(0),
    )
    # A random order gets somewhat more than the label's share of the images.
    by_chance = present / known + (1 - present / known) * (known.log() + 0.6) / known
    chance = by_chance[precisions.isfinite()].mean().item()
    finding = f"Mean average precision on {len(answers):,} {title} images is {overall}"
    if overall.low <= chance:
        yield Reason("guessing", f"{finding}, which does not beat the {chance:.1%} of a guess.", _MORE)
    elif overall.low < chance + _CLEAR * (1 - chance):
        yield Reason("doubtful", f"{finding}, which may be little above the {chance:.1%} of a guess.", _MORE)
    else:
        yield Reason(
            "usable",
            f"{finding}, where a guess gets {chance:.1%}.",
            "Confirm it on new images with `fewdistill evaluate`.",
        )
    is_missed = (precisions < by_chance + _HARDLY_FOUND * (1 - by_chance)) & (present >= _ENOUGH_TO_MISS)
    if missed := [name for name, is_so in zip(names, is_missed, strict=True) if is_so]:
        yield Reason(
            "doubtful", f"It finds {some(missed, 10)} hardly better than chance.", "Label more such images."
        )
    trained = splits.get(TITLES[CROSS_VALIDATED], answers).targets
    for value, word in ((1, "have"), (0, "are known to lack")):
        counts = (trained == value).sum(0).tolist()
        if rare := [name for name, count in zip(names, counts, strict=True) if count < _ENOUGH_TO_MISS]:
            finding = (
                f"Under {_ENOUGH_TO_MISS} training images {word} {some(rare, 10)}, which is too few to "
                "learn from."
            )
            yield Reason("doubtful", finding, "Label more such images.")
    if unjudged := [name for name, value in zip(names, precisions, strict=True) if value.isnan()]:
        yield Reason(
            "usable", f"Those images cannot judge {some(unjudged, 10)}, so the figure leaves that out."
        )


def _or_none(value: Tensor) -> float | None:
    return None if value.isnan() else value.item()
