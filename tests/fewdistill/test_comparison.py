import csv
import statistics

import pytest
import timm

from fewdistill.cli import main
from fewdistill.comparing.plan import Plan
from fewdistill.methods import SHIPPED
from fewdistill.runs.folder import Run
from fewdistill.settings.flags import parse_flags
from fewdistill.settings.overrides import CONFIGS, merged
from support.commands import TINY, manifest, snapshot, weights

NO_DOWNLOAD = ("--external", "small_resnet", "--meta_distiller.external_pretrained", "false")
STUDENTS = sorted(set(SHIPPED) - {"vote", "stacking", "forest"})


def rows(out):
    with (out / "compare.csv").open() as stream:
        return list(csv.DictReader(stream))


@pytest.fixture(scope="module")
def everything(colours, tmp_path_factory):
    out, create = tmp_path_factory.mktemp("everything"), timm.create_model
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timm, "create_model", lambda name, _pretrained, **args: create("test_resnet", **args))
        flags = ["--data", str(colours), "--out", str(out), *TINY, *NO_DOWNLOAD, "--report", "true"]
        assert main(["compare", *flags]) == 0
    return out


def test_every_method_runs_on_the_same_splits_and_shares_its_teachers(everything, finished):
    assert list(rows(everything)[0]) == ["method", "seed", "per_class", "accuracy", "seconds"]
    assert [row["method"] for row in rows(everything)] == SHIPPED and len(SHIPPED) == 14
    trial = everything / "per_class_all" / "seed_0"
    assert len({manifest(trial / name / "student")["data_fingerprint"] for name in STUDENTS}) == 1
    assert len({weights(trial / name) for name in STUDENTS}) == len(STUDENTS)
    assert sorted(path.parent.name for path in trial.glob("*/teachers")) == ["ensemble_boosting", "shared"]
    assert weights(trial / "ensemble") == weights(finished)
    assert manifest(trial / "finetune" / "student")["settings"]["meta_distiller.pretrained"]
    assert {row["method"]: row["accuracy"] for row in rows(everything)}["forest"] == "1.0"
    page = (everything / "report.html").read_text()
    assert all(f">{name}<" in page for name in SHIPPED) and "above l2tww's on" in page


def test_seeds_and_sizes_give_a_table_and_repeating_trains_nothing(cli, colours, tmp_path):
    flags = ("--methods", "[scratch, Forest]", "--seeds", 2, "--per_class", "[2, 4]")
    table = cli("compare", "--data", colours, "--out", tmp_path, *TINY, *flags).out
    assert len(rows(tmp_path)) == 8
    found = [
        100 * float(r["accuracy"]) for r in rows(tmp_path) if (r["method"], r["per_class"]) == ("scratch", "4")
    ]
    assert f"{statistics.mean(found):.1f} ± {statistics.stdev(found):.1f}" in table

    def students():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("weights.safetensors")}

    before = students()
    cli("compare", "--out", tmp_path, "--methods", "scratch")
    assert students() == before and len(rows(tmp_path)) == 8
    files = snapshot(tmp_path)
    assert (
        "lr was 0.005 and is now 0.1"
        in cli("compare", "--out", tmp_path, "--meta_distiller.lr", 0.1, status=1).err
    )
    assert snapshot(tmp_path) == files


def test_a_method_of_ones_own_is_one_file(cli, colours, tmp_path, monkeypatch):
    (tmp_path / "slow.py").write_text(
        'def settings(shared):\n    return {"meta_distiller": {"beta": 0, "lr": 1e-4}}\n'
    )
    monkeypatch.syspath_prepend(tmp_path)
    flags = ("--methods", "[slow]", "--variants.slow.meta_distiller.steps", 3)
    cli("compare", "--data", colours, "--out", tmp_path / "out", *TINY, *flags)
    settings = manifest(tmp_path / "out" / "per_class_all" / "seed_0" / "slow" / "student")["settings"]
    assert (settings["meta_distiller.lr"], settings["meta_distiller.steps"]) == (1e-4, 3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--methods", "[scratch, ensembel]"], "Did you mean ensemble"),
        (["--seeds", 0], "seeds is 0"),
        (["--per_class", "[3, 0]"], "per_class is 0"),
        (["--data.test_share", 0], "needs test images"),
        (["--variants.kd.meta_distiller.temprature", 2], "Did you mean temperature"),
        (["--variants.kd.per_class", 2], "all methods must share"),
        (["--variants.kdd.meta_distiller.lr", 2], "not among the methods"),
    ],
)
def test_bad_input_stops_a_comparison_before_anything_is_written(cli, colours, tmp_path, flags, message):
    command = ("compare", "--data", colours, "--out", tmp_path / "out", *TINY, "--methods", "[scratch, kd]")
    assert message in cli(*command, *flags, status=1).err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["cub200", "cifar10"])
def test_the_papers_comparisons_run_when_scaled_down(cli, colours, tmp_path, name):
    config = ["--config", str(CONFIGS / "comparisons" / f"{name}.yaml")]
    plan = Plan.resolve(tmp_path, parse_flags(config))
    for contender in plan.contenders:
        full = Run.resolve(tmp_path, merged(plan.shared, contender.changes)).settings
        assert (full["teachers"], full["meta_distiller"]["epochs"]) == (20, 200)
    smaller = (
        "--teacher.backbone",
        "small_resnet",
        "--teacher.pretrained",
        "false",
        "--student",
        "small_resnet",
    )
    shorter = ("--recipe", "paper", "--teachers", 1, "--meta_distiller.steps", 2, "--per_class", 4)
    cli("compare", *config, "--data", colours, "--out", tmp_path, *TINY, *NO_DOWNLOAD, *smaller, *shorter)
    assert len(rows(tmp_path)) == len(plan.contenders)


def test_the_deep_sigmoid_network_warns_and_names_the_remedies(cli, tmp_path):
    command = ("compare", "--config", "configs/comparisons/vanishing_gradients.yaml", "--out", tmp_path)
    command += ("--meta_distiller.steps", 20, "--per_class", 10, "--classes", 3, "--report", "false")
    warning = cli(*command, "--methods", "[no_remedy]").err
    assert "try batch_norm: true, residual: true, activation: relu, init: matched." in warning
    assert any(line.startswith("The student's gradients vanish") for line in warning.splitlines())
    assert "vanish:" not in cli(*command, "--methods", "[all_remedies]").err


def test_sizes_with_commas_are_numbers_and_a_refused_variant_changes_nothing(cli, colours, tmp_path):
    cli("compare", "--data", colours, "--out", tmp_path, *TINY, "--methods", "scratch", "--per_class", "10,2")
    assert [row["per_class"] for row in rows(tmp_path)] == ["2", "10"]
    before = snapshot(tmp_path)
    error = cli("compare", "--out", tmp_path, "--variants.scratch.meta_distiller.lr", 0.1, status=1).err
    assert "meta_distiller.lr was" in error and snapshot(tmp_path) == before
