"""The default recipe against tuned fine-tuning. Further flags are `fewdistill run`'s, for every run."""

import sys
import time
from argparse import ArgumentParser
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean

from fewdistill.exits import exit_status
from fewdistill.runs.baseline import LABELS_ALONE
from fewdistill.runs.folder import Run
from fewdistill.runs.results import METRICS
from fewdistill.settings.flags import parse_flags
from fewdistill.settings.overrides import Settings, merged
from fewdistill.training.pipeline import train
from fewdistill_core.files import read_json, write_json
from rows import ROWS, Row

FEWER_ERRORS = 0.2
MINUTES = 30
LR_FACTORS = (0.5, 1, 2, 4)  # of the recipe's, for the baseline; the grid grows while the best is at its edge
ABLATIONS: dict[str, Settings] = {
    "teachers": {"teachers": 0, "meta_distiller": {"beta": 0}},
    "merged_maps": {"meta_distiller": {"beta": 0}},
    "meta_learning": {"meta_distiller": {"hypergradient": "off"}},
    "external_network": {"meta_distiller": {"external": None}},
}


@dataclass
class Trial:
    row: Row
    data: Path
    out: Path
    changes: Settings
    tuning: bool  # score on validation images, and leave the test images alone

    def default(self, seed: int) -> Run:
        name = f"{'tuning_' * self.tuning}seed_{seed}"
        own = self.row.settings(self.data, self.out, self.tuning) | {"seed": seed}
        return Run.resolve(self.out / self.row.name / name, merged(own, self.changes))

    def varied(self, seed: int, name: str, changes: Settings) -> float:
        base = self.default(seed)
        base.save(base.load_data())
        own = {"reuse": str(base.folder), "baseline": False, "report": False}
        return accuracy(Run.resolve(base.folder.with_name(f"{base.folder.name}_{name}"), merged(own, changes)))

    def fine_tuned(self, seed: int, lr: float, steps: int) -> float:
        return self.varied(seed, f"lr_{lr:g}", {"meta_distiller": LABELS_ALONE | {"lr": lr, "steps": steps}})

    def tuned_lr(self, lr: float, steps: int) -> float:
        tuning = replace(self, tuning=True)
        found = {lr * factor: tuning.fine_tuned(0, lr * factor, steps) for factor in LR_FACTORS}
        while True:
            best = max(found, key=lambda each: (found[each], each == lr))
            if min(found) < best < max(found):
                return best
            further = best * 2 if best == max(found) else best / 2
            found[further] = tuning.fine_tuned(0, further, steps)


def accuracy(run: Run) -> float:
    """A run is timed the first time that it goes from nothing to its end."""
    is_fresh, started = not any(map(run.is_done, run.jobs)), time.monotonic()
    result = train(run)
    if is_fresh:
        write_json(run.folder / "minutes.json", (time.monotonic() - started) / 60)
    assert result.accuracy is not None
    print(f"{run.folder}: {result.accuracy:.1%}", flush=True)
    return 100 * result.accuracy


def judged(trial: Trial, seeds: range, ablate: bool) -> str:
    runs = [trial.default(seed) for seed in seeds]
    ours = mean(map(accuracy, runs))
    lr, steps = (runs[0].settings["meta_distiller"][key] for key in ("lr", "steps"))
    best = trial.tuned_lr(lr, steps)
    theirs = mean(
        100 * own["test_accuracy"]
        if best == lr and (own := read_json(run.folder / METRICS)["baseline"])
        else trial.fine_tuned(seed, best, steps)
        for seed, run in zip(seeds, runs, strict=True)
    )
    fewer = (ours - theirs) / (100 - theirs) if theirs < 100 else 0
    timed = [read_json(file) for run in runs if (file := run.folder / "minutes.json").is_file()]
    figures = [
        _against(f"student {ours:.1f}", trial.row.target, ours >= (trial.row.target or 0)),
        f"fine-tuning {theirs:.1f} at {best:g}",
        _against(f"{fewer:.0%} fewer errors", f"{FEWER_ERRORS:.0%}", fewer >= FEWER_ERRORS),
        _against(f"{max(timed):.0f} minutes", MINUTES, max(timed) <= MINUTES) if timed else "not timed",
    ]
    for name, changes in ABLATIONS.items() if ablate else ():
        without = mean(trial.varied(seed, f"without_{name}", changes) for seed in seeds)
        figures.append(f"without {name} {without:.1f}")
    return f"{trial.row.name}: {'; '.join(figures)}"


def _against(figure: str, target: object, is_met: bool) -> str:
    return figure if target is None else f"{figure} ({'meets' if is_met else 'MISSES'} {target})"


def main() -> None:
    parser = ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--datasets", type=Path, required=True, help="holds cifar10, eurosat and CUB_200_2011")
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"), help="finished work is reused")
    for_cpu = [row.name for row in ROWS.values() if not row.needs_gpu]
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=for_cpu)
    parser.add_argument("--ablate", nargs="*", choices=ROWS, default=["eurosat_unlabelled", "cub"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--tuning", action="store_true", help="score on validation images instead")
    options, flags = parser.parse_known_args()
    trials = [
        Trial(ROWS[name], options.datasets.resolve(), options.out.resolve(), parse_flags(flags), options.tuning)
        for name in options.rows
    ]
    print("\n".join([judged(t, range(options.seeds), t.row.name in options.ablate) for t in trials]))


if __name__ == "__main__":
    sys.exit(exit_status(main))
