"""The score above which a part is rejected, from the scores of held-out images. It needs no PyTorch."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fewdistill_core.verdict import Reason

# Times the normal quantile of the rate, as real good parts have longer tails than a bell curve. A score beyond
# the first may be a defect's, and one beyond the second is taken for one.
_SUSPECT, _BLATANT = 1.75, 4.0
_LEEWAY = 1.5  # times the asked rate, that suspects may cost if they are good after all
_MOST_HIDDEN = 0.1  # of the good images, that may be taken for defects


class Threshold(NamedTuple):
    """The score above which a part is rejected, and what the verdict says of it."""

    value: float
    reasons: list[Reason]


@dataclass(frozen=True)
class Goal:
    """The rate of false alarms, or of caught defects, that sets the threshold."""

    false_alarms: float | None = None
    catch: float | None = None

    @property
    def allowed(self) -> float:
        """The share of good parts that may be rejected or, with `catch`, of defects that may be missed."""
        return 1 - self.catch if self.catch else self.false_alarms or 0.05

    def threshold(self, good: np.ndarray, defects: np.ndarray, drifted: ArrayLike = ()) -> Threshold:
        """Set it from held-out scores, and no lower than a typical score of the good parts' `drifted` copies.

        Each copy has every kind of drift at once, so allowing for the worst would let many defects pass.
        """
        scores = -defects if self.catch else good
        reasons = [self._too_few(len(scores))] if (len(scores) + 1) * self.allowed < 1 - 1e-9 else []
        if self.catch:
            return Threshold(-_passed_by(self.allowed, scores) - 1e-4, reasons)
        centre, spread = centre_and_spread(good)
        reach = NormalDist().inv_cdf(1 - min(self.allowed, 0.05)) * spread
        least = (
            float(np.quantile(defects, 0.25)) if len(defects) else -math.inf
        )  # hidden ones would score alike
        suspect, blatant = (max(centre + times * reach, least) for times in (_SUSPECT, _BLATANT))
        kept = good[good <= max(blatant, _passed_by(_MOST_HIDDEN + 1 / len(good), good))]
        value = min(_passed_by(self.allowed, kept), max(suspect, _passed_by(_LEEWAY * self.allowed, good)))
        if len(copies := np.asarray(drifted)):
            value = max(value, _passed_by((1 + self.allowed) / 2, copies))
        if value < _passed_by(self.allowed, good):
            hidden = int((good > value).sum())
            finding = (
                f"{hidden} of the {len(good)} good training images score far above the others, so the "
                "threshold takes "
                f"them for defects. If they are good, about {(hidden + 1) / (len(good) + 1):.0%} of good "
                "parts will be rejected."
            )
            reasons.append(
                Reason("usable", finding, "Look at the suspected good images with `fewdistill audit`.")
            )
        return Threshold(value, reasons)

    def _too_few(self, images: int) -> Reason:
        kind, asked = (
            ("defective", f"a catch of {100 * self.catch:g}%")
            if self.catch
            else ("good", f"{100 * self.allowed:g}% false alarms")
        )
        return Reason(
            "doubtful",
            f"{images} {kind} images are too few for {asked}. Expect about one {kind} part in {images + 1} to "
            "be misjudged.",
            f"Give it {math.ceil(1 / self.allowed - 1e-9) - 1:,} or more {kind} images for {asked}.",
        )


def _passed_by(share: float, scores: np.ndarray) -> float:
    """A new image passes the k-th highest of n held-out scores with a chance of k in n + 1."""
    rank = min(len(scores), math.floor((len(scores) + 1) * share + 1e-9))
    return float(np.sort(scores)[-max(1, rank)])


def centre_and_spread(scores: ArrayLike) -> tuple[float, float]:
    """A median and a deviation, which a few wild scores do not move."""
    low, centre, high = np.quantile(np.asarray(scores), [0.1, 0.5, 0.85]).tolist()
    return centre, max((high - low) / 2.318, 1e-3)
