"""The models that a user could deploy, by accuracy, latency and size; and what to do about them."""

import math
from dataclasses import asdict, dataclass, replace
from statistics import mean
from typing import Any

from fewdistill.planning.inputs import on_patches, room_for
from fewdistill.planning.students import TRIED_CLASSES, Candidate, second_network, shipped
from fewdistill.runs.folder import Run
from fewdistill.runs.jobs import EMBEDDINGS, STUDENT
from fewdistill.settings.general import General
from fewdistill_core.artifacts import CROSS_VALIDATED, Manifest
from fewdistill_core.deploy.student import Student
from fewdistill_core.errors import FewdistillError
from fewdistill_core.fitting.gate import SHARES
from fewdistill_core.images.sizes import size_in_words
from fewdistill_core.networks import NetworkSpec
from fewdistill_core.scores import wilson_interval
from fewdistill_core.spreadsheet import as_table

_WORTH_A_STEP = 0.02  # of held-out accuracy; training the student makes up for less
_IN_THE_TABLE = {"facebook/dinov2-small": "vit_small_patch14_dinov2.lvd142m"}  # the same weights
Metrics = dict[str, float]


@dataclass(frozen=True)
class Option:
    name: str
    kind: str  # student, baseline, frozen or candidate
    accuracy: float | None  # on the images that the student is judged on
    held_out: float | None  # on training images, as a mean over the classes
    ms: float | None
    mb: float | None


def options_of(
    run: Run, split: str | None, baseline: dict[str, Any] | None, verdict: str
) -> dict[str, Any] | None:
    """For a run that chose its student. That is timed here, and the table's latencies are scaled by it."""
    from fewdistill_core.deploy.latency import cost_of  # onnx is slow to import
    from fewdistill_core.deploy.onnx_file import model_of

    if run.plan.candidates is None:
        return None
    student, figure = run.artifact(STUDENT), run.data.task.figure
    key = f"{split}_{figure.removeprefix('balanced_')}"
    ours = replace(_candidate(student.manifest["architecture"]), padded=run.data.reader.framing == "padded")
    listed = _listed(ours)
    untimed = None if run.general.onnx else listed  # timing needs an export, which is slow
    if gate := student.manifest.get("gate"):
        ms, mb, untimed = gate["ms"][0], gate["mb"][0], None
    else:
        try:
            ms, mb = (untimed.ms, untimed.mb) if untimed else cost_of(model_of(Student(student)), ours.input)
        except FewdistillError:  # it cannot be exported
            return None
    ours, pace = replace(ours, ms=ms, mb=mb), ms / listed.ms if listed else 1.0
    scores = [student.manifest["metrics"].get(name) for name in (key, f"{CROSS_VALIDATED}_{figure}")]
    scores = [None, None] if run.data.good else scores  # an accuracy would hide which mistakes it makes
    rows = [Option(f"student: {ours.title}", "student", scores[0], scores[1], ms, mb)]
    second_ms = gate["ms"][1] if gate else second_network().ms * pace
    if gate:
        name = f"{rows[0].name}, passing {gate['share']:.0%} on"
        rows[0] = replace(rows[0], name=name, ms=ms + gate["share"] * second_ms, mb=sum(gate["mb"]))
    needs_int8 = any(row.get("int8") for row in run.plan.candidates[:1])
    if needs_int8 and (small := _listed(replace(ours, int8=True))):
        rows.append(Option("the same in int8", "candidate", None, None, small.ms * pace, small.mb))
    if baseline:
        rows.append(Option(f"the same by {baseline['name']}", "baseline", baseline.get(key), None, ms, mb))
    networks = (
        run.artifact(EMBEDDINGS).manifest["networks"]
        if EMBEDDINGS in run.jobs and run.is_done(EMBEDDINGS)
        else []
    )
    frozen = [
        (
            replace(_candidate(network["architecture"]), padded=ours.padded, int8=network.get("int8", False)),
            network["metrics"],
        )
        for network in networks
    ]
    rows += [
        _frozen_option(network, (metrics.get(key), metrics.get(f"held_out_{figure}")), ours, pace)
        for network, metrics in frozen
    ]
    # Candidates are tried on some of many classes, which is an easier task than the other rows'.
    is_same_task = len(student.manifest["classes"]) <= TRIED_CLASSES
    shown = {network.title for network, _ in frozen} | (set() if is_same_task else {ours.title})
    shown |= {ours.title} if run.plan.route in ("patches", "large_input") else set()
    for candidate in (Candidate(**row) for row in run.plan.candidates):
        if candidate.title not in shown:
            known, held_out = _listed(candidate) or candidate, candidate.held_out if is_same_task else None
            rows.append(
                Option(f"{candidate.title}, frozen", "candidate", None, held_out, known.ms * pace, candidate.mb)
            )
    rows[1:] = sorted(rows[1:], key=lambda row: not row.name.startswith("the same"))
    advice = _advice(verdict, baseline if run.data.task.has_classes else None, needs_int8)
    is_default = (
        _IN_THE_TABLE.get(run.student.external or "") and run.student.external_size == second_network().size
    )
    curves = student.manifest.get("passing_on", {}) if gate or is_default else {}
    advice += _pass_on(curves[CROSS_VALIDATED], ours, second_ms, run.general) if curves and not gate else ""
    advice += _step_up(run, student.manifest, ours, frozen, pace)
    passing_on = {"passing_on": curves | {"ms": [ms + share * second_ms for share in SHARES]}} if curves else {}
    return {
        "rows": [asdict(row) for row in rows],
        "advice": advice,
        "timed": not untimed,
        "figure": figure,
    } | passing_on


def was_tuned(run: Run) -> bool:
    return run.student.takes_steps and run.plan.route != "head"  # before version 3, that route took one step


def _candidate(architecture: dict[str, Any]) -> Candidate:
    spec = NetworkSpec(**architecture)
    return Candidate(spec.name, 1, spec.blocks, 0, 0, patches=spec.reads_patches).at(architecture["image_size"])


def _frozen_option(
    network: Candidate, scores: tuple[float | None, float | None], ours: Candidate, pace: float
) -> Option:
    if network.title == ours.title:
        return Option("the same, frozen", "frozen", *scores, ours.ms, ours.mb)
    cost = (known.ms * pace, known.mb) if (known := _listed(network)) else (None, None)
    return Option(
        f"{network.name}, {size_in_words(network.input)}, frozen{', in int8' * network.int8}",
        "frozen",
        *scores,
        *cost,
    )


def as_lines(options: dict[str, Any], heading: str) -> list[str]:
    rows = [
        [row.name, row.accuracy, row.held_out, row.ms and f"{row.ms:.1f}", row.mb and round(row.mb)]
        for row in (Option(**stored) for stored in options["rows"])
    ]
    caveat = ["The costs are from a shipped table, not this machine."] * (not options["timed"])
    caveat += ["Its figures are mean average precisions."] * (options.get("figure") == "mean_average_precision")
    return [as_table(["model", heading, "held out", "ms", "MB"], rows), *caveat, options["advice"], ""]


def _listed(wanted: Candidate) -> Candidate | None:
    """The table's nearest entry, at that size."""
    name = _IN_THE_TABLE.get(wanted.name, wanted.name).partition(".")[0]
    known = [
        row
        for row in (on_patches() if wanted.patches else (shipped()[0], *shipped()[1]))
        if (row.name.partition(".")[0], row.blocks, row.int8) == (name, wanted.blocks, wanted.int8)
    ]
    return min(known, key=lambda row: abs(row.size - wanted.size)).at(wanted.input) if known else None


def _advice(verdict: str, baseline: dict[str, Any] | None, needs_int8: bool) -> str:
    if baseline and baseline.get("gain_interval", [0, 0])[1] < 0 and baseline["verdict"] != "guessing":
        return "The model in baseline/ is clearly better than the student."
    if verdict == "guessing":
        return "Do not use the student, which is guessing."
    advice = (
        "Use the student." if verdict == "usable" else "Settle the verdict's doubts before you use the student."
    )
    return advice + " To fit your budget, export it with --int8, which checks its accuracy." * needs_int8


def _pass_on(held_out: list[float | None], first: Candidate, second_ms: float, budget: General) -> str:
    """By the mean over the nearby shares, as each alone turns on an image or two."""
    alone, *near = (held_out[SHARES.index(share)] or 0 for share in (0, 0.15, 0.2, 0.25, 0.3))
    if (gain := mean(near) - alone) < _WORTH_A_STEP:
        return ""
    needs = {"max_ms": first.ms + second_ms, "max_mb": first.mb + second_network().mb}
    raised = {name: need for name, need in needs.items() if (getattr(budget, name) or math.inf) < need}
    mean_ms = first.ms + second_ms / 4
    if not raised and (budget.mean_ms or 0) >= mean_ms:
        return ""  # it was tried, and did not pay
    flags = " ".join(f"--{name} {math.ceil(need)}" for name, need in ({"mean_ms": mean_ms} | raised).items())
    return (
        f" Passing its least sure fifth to DINOv2 gains {100 * gain:.0f} points on your held-out images; "
        f"{flags} does that."
    )


def _step_up(
    run: Run, student: Manifest, ours: Candidate, frozen: list[tuple[Candidate, Metrics]], pace: float
) -> str:
    """A larger network is offered only where it leads on this run's held-out images, and is not guessing."""
    held_out = student["metrics"].get(f"{CROSS_VALIDATED}_{run.data.task.figure}")
    images, classes = student["images"].get(CROSS_VALIDATED, 0), len(student["classes"])
    key = f"held_out_{run.data.task.figure}"
    rivals = [
        (metrics[key], known)
        for network, metrics in frozen
        if (known := _listed(network)) and network.title != ours.title and key in metrics
    ]
    if held_out is None or not rivals:
        return ""
    accuracy, step = max(rivals, key=lambda rival: rival[0])
    if accuracy < held_out + _WORTH_A_STEP or wilson_interval(accuracy, images)[0] <= 1 / classes:
        return ""
    return (
        f" Frozen, {step.title} is {100 * (accuracy - held_out):.0f} points ahead of it on your {images:,} "
        f"held-out images{', before the student was tuned' * was_tuned(run)}; "
        f"{room_for(replace(step, ms=step.ms * pace), run.general)} makes room for that."
    )
