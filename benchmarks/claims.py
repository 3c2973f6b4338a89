"""The paper's claims, judged from one finished run of each method."""

from collections.abc import Callable, Mapping
from statistics import mean

from page import Cells

from fewdistill.reporting.evidence import Evidence
from fewdistill.runs.jobs import STUDENT
from fewdistill_core.scores import paired_gain

LAST_LOGGED = 5  # values of λ, which are each of one batch
Finding = tuple[str, str]  # the outcome, and its evidence


def by_interval(low: float, high: float) -> str:
    return "held" if low > 0 else "failed" if high < 0 else "not shown"


def beats(ours: Evidence, theirs: Evidence) -> Finding:
    gain, low, high = paired_gain(ours.answers.hits, theirs.answers.hits)
    return by_interval(low, high), f"{100 * gain:+.1f} points ({100 * low:+.1f} to {100 * high:+.1f})"


def fourth_depth_dominates(run: Evidence) -> Finding:
    curves = [curve for name, curve in run.curves(STUDENT).items() if name.startswith("lambda_merged_")]
    final = [mean(value for _, value in curve[-LAST_LOGGED:]) for curve in curves]
    outcome = "held" if final[3] > sum(final[:3]) else "failed"
    return outcome, f"λ ends at {', '.join(f'{value:.2f}' for value in final)}"


def more_effective_pixels(ours: Evidence, theirs: Evidence) -> Finding:
    first, second = ours.analysis["ratio_learned"], theirs.analysis["ratio_learned"]
    _, low, high = paired_gain(first > second, first < second)
    return by_interval(low, high), f"on {int((first > second).sum())} of {len(first)} images"


CLAIMS: dict[str, tuple[Callable[..., Finding], tuple[str, ...]]] = {
    "`kd` beats `scratch`": (beats, ("kd", "scratch")),
    "`l2tww` beats `scratch`": (beats, ("l2tww", "scratch")),
    "`ensemble` beats `kd`": (beats, ("ensemble", "kd")),
    "`ensemble_external` beats `l2tww`": (beats, ("ensemble_external", "l2tww")),
    "the external network adds to `ensemble`": (beats, ("ensemble_external", "ensemble")),
    "meta-learning adds to `ensemble_uniform`": (beats, ("ensemble", "ensemble_uniform")),
    "the fourth depth outweighs the other three together": (fourth_depth_dominates, ("ensemble",)),
    "more effective pixels than `l2tww`": (more_effective_pixels, ("ensemble_external", "l2tww")),
}


def judged(runs: Mapping[str, Evidence]) -> list[Cells]:
    """Return a row for each claim whose methods are among those runs."""
    return [
        [claim, *check(*(runs[method] for method in methods))]
        for claim, (check, methods) in CLAIMS.items()
        if runs.keys() >= set(methods)
    ]
