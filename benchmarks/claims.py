"""Each of the paper's claims, judged from finished comparisons."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

from torch import Tensor

from fewdistill.reporting.evidence import Evidence
from fewdistill.runs.folder import Run
from fewdistill.runs.jobs import STUDENT
from fewdistill.runs.results import seconds_of
from fewdistill.runs.scoreboard import read_scores
from fewdistill_core.artifacts import PREDICTIONS
from fewdistill_core.scores import paired_gain

MUCH_FASTER = 2  # times
LAST_LOGGED = 5  # values of λ, which are each of one batch


@dataclass(frozen=True)
class Finding:
    verdict: str
    evidence: str


def runs_of(comparison: Path, method: str) -> dict[tuple[int | None, int], Evidence]:
    """By size and seed."""
    scores = [score for score in read_scores(comparison) if score.method == method]
    return {(s.per_class, s.seed): Evidence(Run.stored(s.folder(comparison))) for s in scores}


def first_run(comparison: Path, method: str) -> Evidence:
    return next(iter(runs_of(comparison, method).values()))


def hits(evidence: Evidence) -> Tensor:
    saved = evidence.student.tensors(PREDICTIONS)
    return saved["test_logits"].argmax(1) == saved["test_labels"]


def beats(ours: str, theirs: str) -> Callable[[Path], Finding]:
    """It holds, or fails, when the paired 95% interval leaves out zero on every seed that both have."""

    def finding(comparison: Path) -> Finding:
        first, second = runs_of(comparison, ours), runs_of(comparison, theirs)
        gains, lows, highs = zip(
            *(paired_gain(hits(first[key]), hits(second[key])) for key in first.keys() & second.keys()),
            strict=True,
        )
        verdict = "held" if min(lows) > 0 else "failed" if max(highs) < 0 else "not shown"
        return Finding(verdict, f"{100 * mean(gains):+.1f} points")

    return finding


def bagging_is_as_accurate(comparison: Path) -> Finding:
    found = beats("ensemble", "ensemble_boosting")(comparison)
    return Finding("failed" if found.verdict == "failed" else "held", found.evidence)


def bagging_is_much_faster(comparison: Path) -> Finding:
    runs = (first_run(comparison, method).run for method in ("ensemble", "ensemble_boosting"))
    bagged, boosted = (list(seconds_of(run, run.teachers).values()) for run in runs)
    in_turn, side_by_side = sum(boosted) / sum(bagged), sum(boosted) / max(bagged)
    verdict = (
        "held" if in_turn >= MUCH_FASTER else "only in parallel" if side_by_side >= MUCH_FASTER else "failed"
    )
    return Finding(verdict, f"{in_turn:.1f} times on one core; the slowest bag alone, {side_by_side:.1f}")


def final_strengths(run: Evidence) -> dict[str, float]:
    """λ at the end of training, by pair."""
    curves = {name: curve for name, curve in run.curves(STUDENT).items() if name.startswith("lambda_merged_")}
    return {name: mean(value for _, value in curve[-LAST_LOGGED:]) for name, curve in curves.items()}


def fourth_depth_dominates(comparison: Path) -> Finding:
    final = list(final_strengths(first_run(comparison, "ensemble")).values())
    verdict = "held" if final[3] > sum(final[:3]) else "failed"
    return Finding(verdict, f"λ ends at {', '.join(f'{value:.2f}' for value in final)}")


def more_effective_pixels(comparison: Path) -> Finding:
    ours, theirs = (first_run(comparison, m).analysis["ratio_learned"] for m in ("ensemble_external", "l2tww"))
    _, low, high = paired_gain(ours > theirs, ours < theirs)
    verdict = "held" if low > 0 else "failed" if high < 0 else "not shown"
    return Finding(verdict, f"on {int((ours > theirs).sum())} of {len(ours)} images")


def gains_shrink_with_images(comparisons: list[Path]) -> Finding:
    """Over the labels alone, on the first seed."""
    ours, plain = (
        {key: run for folder in comparisons for key, run in runs_of(folder, method).items()}
        for method in ("ensemble_external", "scratch")
    )
    keys = sorted(ours.keys() & plain.keys())
    fewest, most = (paired_gain(hits(ours[key]), hits(plain[key])) for key in (keys[0], keys[-1]))
    verdict = "held" if fewest[1] > most[2] else "failed" if fewest[2] < most[1] else "not shown"
    return Finding(
        verdict, f"{100 * fewest[0]:+.1f} at {keys[0][0]} per class, {100 * most[0]:+.1f} at {keys[-1][0]}"
    )


ON_EACH_DATASET = {
    "`ensemble` beats `kd`": beats("ensemble", "kd"),
    "`ensemble_external` beats `l2tww`": beats("ensemble_external", "l2tww"),
    "the external network adds to `ensemble`": beats("ensemble_external", "ensemble"),
    "meta-learning adds to `ensemble_uniform`": beats("ensemble", "ensemble_uniform"),
    "bagging is as accurate as boosting": bagging_is_as_accurate,
    "bagging is much faster": bagging_is_much_faster,
    "the fourth depth outweighs the rest": fourth_depth_dominates,
    "more effective pixels than `l2tww`": more_effective_pixels,
}


def judge(cifar: Path, cub: Path, curve: Path) -> dict[str, list[Finding]]:
    found = {claim: [check(cifar), check(cub)] for claim, check in ON_EACH_DATASET.items()}
    return found | {"the gain is larger with fewer images": [gains_shrink_with_images([cifar, curve])]}


def as_markdown(findings: dict[str, list[Finding]]) -> str:
    lines = ["| claim | CIFAR-10 | CUB-200 |", "| --- | --- | --- |"]
    for claim, found in findings.items():
        lines.append(f"| {claim} | {' | '.join(f'**{f.verdict}**: {f.evidence}' for f in found)} |")
    return "\n".join(lines)
