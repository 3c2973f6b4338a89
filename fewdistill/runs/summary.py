"""The dozen lines that end a run, from its `metrics.json`. The report has the rest."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import mean
from typing import Any

from fewdistill.runs import succession
from fewdistill.runs.jobs import BASELINE, STUDENT
from fewdistill_core.artifacts import CROSS_VALIDATED, headline_split
from fewdistill_core.scores import gain_in_points
from fewdistill_core.sites import in_percent
from fewdistill_core.system import for_shell
from fewdistill_core.tasks import task_named
from fewdistill_core.tasks.judging import TITLES
from fewdistill_core.verdict import Verdict

REPORT = "report.html"
Metrics = Mapping[str, Any]


def summary_of(metrics: Metrics, folder: Path) -> str:
    """Return the verdict, the accuracy, the cost, at most one suggestion, and the next command."""
    verdict = Verdict.stored(metrics)
    assert verdict
    lines = [f"Verdict: {verdict.word}.", *(f"  {reason.finding}" for reason in verdict.reasons)]
    lines += [*_accuracy(metrics), *_comparisons(metrics), *_cost(metrics)]
    if suggestion := next(suggestions(metrics, verdict), None):
        lines.append(f"Suggestion: {suggestion}")
    if (folder / REPORT).is_file():
        lines.append(f"The report is {folder / REPORT}.")
    if verdict.word == "guessing":
        lines.append(f"The model is in {folder / STUDENT.name}, but it is guessing. Do not use it.")
    else:
        lines.append(f"The model is in {folder / STUDENT.name}. Use it with:")
        lines.append(f"  fewdistill predict --model {for_shell(folder)} --images PATH")
    return "\n".join(lines)


def suggestions(metrics: Metrics, verdict: Verdict) -> Iterator[str]:
    """Yield what the user could do next, the most pressing first."""
    gravest, *causes = verdict.reasons  # a cause's remedy says more than that of a poor figure
    remedies = [reason.remedy for reason in (*causes, gravest) if reason.remedy]
    if verdict.word != "usable":
        yield from remedies
    yield from (metrics.get("options") or {}).get("suggestions", ())
    if suspects := metrics.get("suspects"):
        first = suspects[0]
        yield (
            f"Check the doubtful labels with `fewdistill audit`: {first['name']} is labelled {first['label']}, "
            f"and looks like {first['guess']}."
        )
    if verdict.word == "usable":
        yield from remedies


def gain_in_words(baseline: Metrics) -> str:
    points = gain_in_points(baseline["gain"], *baseline["gain_interval"])
    if baseline["gain"] > 0:
        return f"Distillation's gain over {baseline['name']} is {points}."
    other = "" if baseline["verdict"] == "guessing" else f" Consider the model in {BASELINE.name}/."
    return f"No gain over {baseline['name']}: {points}.{other}"


def corrections_in_words(corrections: Metrics) -> str:
    return (
        f"About {corrections['wrong_share']:.0%} of the training labels look wrong. Training overruled "
        f"{corrections['overruled']:,}, and your files are unchanged."
    )


def _accuracy(metrics: Metrics) -> Iterator[str]:
    if not (split := headline_split(metrics)):
        return
    images = f"{metrics['images'][split]:,} {TITLES[split]} images"
    if figures := metrics.get("figures", {}).get(split):
        yield from task_named(metrics["task"]).in_brief(figures, images)
    else:
        accuracy, interval = metrics["student"][f"{split}_accuracy"], in_percent(metrics["intervals"][split])
        yield f"Accuracy: {accuracy:.1%} of {images} are right (95% interval {interval})."
    if split == CROSS_VALIDATED and metrics["fine_tuned"]:
        yield "That describes the student before its last layers were trained."
    if len(sites := metrics.get("sites") or []) > 1:
        worst = sites[0]
        yield f"The worst of {len(sites)} sites is {worst['name']}, with {worst['accuracy']:.1%} right."
    if corrections := metrics.get("corrections"):
        yield corrections_in_words(corrections)


def _comparisons(metrics: Metrics) -> Iterator[str]:
    """With the paper's teachers, the baseline, and the run that this one follows."""
    key = f"{headline_split(metrics)}_accuracy"
    if key in metrics["vote"]:
        teachers = [teacher[key] for teacher in metrics["teachers"]]
        yield f"The teachers average {mean(teachers):.1%}, and their vote gets {metrics['vote'][key]:.1%}."
    if out_of_bag := [teacher["oob_accuracy"] for teacher in metrics["teachers"] if "oob_accuracy" in teacher]:
        yield f"Out of bag, they average {mean(out_of_bag):.1%}."
    if "gain" in (baseline := metrics.get("baseline") or {}):
        yield gain_in_words(baseline)
    if metrics.get("earlier"):
        yield succession.in_words(metrics)


def _cost(metrics: Metrics) -> Iterator[str]:
    if not (options := metrics.get("options")):
        return
    model = options["rows"][0]
    source = "on one thread" if options["timed"] else "by a shipped table"
    name = model["name"].removeprefix("student: ")
    yield f"Cost: {model['mb']:.0f} MB, and a mean of {model['ms']:.1f} ms for an image {source} ({name})."
