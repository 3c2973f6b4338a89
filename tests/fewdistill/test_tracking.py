import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import wandb
import yaml

from fewdistill.runs.folder import Run
from fewdistill.settings.overrides import CONFIGS
from support.commands import TINY, finish, manifest, snapshot, start, wait_until
from support.wandb_server import WandbServer

pytestmark = pytest.mark.slow


@pytest.fixture
def server():
    yield (started := WandbServer())
    started.shutdown()


def ends_of(parameter):
    return parameter.get("values") or [parameter["min"], parameter["max"]]


@pytest.fixture
def base(cli, colours, tmp_path):
    external = ("--external", "small_resnet", "--meta_distiller.external_pretrained", "false")
    flags = ("--data.val_share", 0.25, "--meta_distiller.views", 2, *external)
    cli("run", "--data", colours, "--out", tmp_path / "base", *TINY, *flags)
    return tmp_path / "base"


def test_two_real_agents_share_one_run_and_report_their_metric(server, base, tmp_path):
    def call(*arguments):
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        own = server.environment(tmp_path / "wandb") | {"FEWDISTILL_RUN": str(base), "PATH": path}
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": tmp_path}
        return subprocess.Popen(["wandb", *arguments], env=os.environ | own, **options)

    before = snapshot(base)
    finish(call("sweep", CONFIGS / "sweeps" / "meta_learning.yaml"))
    sweep = yaml.safe_load(server.sweep)
    trials = {
        run_id: {name: ends_of(parameter)[end] for name, parameter in sweep["parameters"].items()}
        for run_id, end in {"lowest": 0, "highest": -1}.items()
    }
    server.trials = dict(trials)
    output = "".join(map(finish, [call("agent", "--count", "1", "team/trial/sweep") for _ in trials]))
    for run_id, values in trials.items():
        trial = base / "trials" / run_id
        assert (trial / "metrics.json").exists(), output
        student = manifest(trial / "student")
        assert values.items() <= student["settings"].items()
        assert server.summaries[run_id][sweep["metric"]["name"]] == student["metrics"]["val_accuracy"]
        assert {path.name for path in trial.iterdir()}.isdisjoint({"teachers", "merger", "cache"})
    assert {path: content for path, content in snapshot(base).items() if path.parts[0] != "trials"} == before


def test_a_trial_of_the_teacher_sweep_logs_its_metric(server, run_copy, tmp_path):
    sweep = yaml.safe_load((CONFIGS / "sweeps" / "teacher.yaml").read_text())
    values = {name: ends_of(parameter)[0] for name, parameter in sweep["parameters"].items()}
    (tmp_path / "args.json").write_text(json.dumps(values))
    filled = {"${args_json_file}": tmp_path / "args.json", "${envvar:FEWDISTILL_RUN}": run_copy}
    trial = server.environment(tmp_path / "wandb") | {"WANDB_SWEEP_ID": "sweep", "WANDB_RUN_ID": "one"}
    finish(start(*(filled.get(word, word) for word in sweep["command"][1:]), environment=trial))
    teacher = manifest(run_copy / "trials" / "one" / "teachers" / "00")
    assert values.items() <= teacher["settings"].items()
    assert server.summaries["one"][sweep["metric"]["name"]] == teacher["metrics"]["oob_accuracy"]


def test_a_trial_has_no_baseline_to_wait_for(run_copy, monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    monkeypatch.setenv("WANDB_RUN_ID", "one")
    trial = Run.resolve(run_copy, {"baseline": True})
    assert trial.folder == run_copy / "trials" / "one" and trial.jobs_with_baseline == trial.jobs


def test_a_sweep_without_validation_images_is_refused(cli, run_copy, monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    monkeypatch.setenv("WANDB_RUN_ID", "one")
    assert (
        "--data.val_share"
        in cli("fit", "--config", "configs/meta_distiller.yaml", "--out", run_copy, status=1).err
    )


def test_stages_are_grouped_with_configs_and_lineage_and_a_stopped_one_continues(server, colours, tmp_path):
    out, environment = tmp_path / "run", server.environment(tmp_path / "wandb")
    flags = ("--teachers", 1, "--meta_distiller.steps", 80, "--checkpoint_seconds", 0)
    command = (
        "run",
        "--data",
        colours,
        "--out",
        out,
        *TINY,
        *flags,
        "--wandb.project",
        "trial",
        "--wandb.artifacts",
    )
    job = start(*command, environment=environment)
    wait_until(lambda: job.poll() is not None or (out / "student" / "checkpoint.ckpt").exists())
    job.send_signal(signal.SIGTERM)
    finish(job, 143)
    assert "Resuming" in finish(start(*command, environment=environment))

    runs = {run["jobType"]: run for run in server.runs.values()}
    assert len(server.runs) == len(runs) == 3
    assert len({run["groupName"] for run in runs.values()}) == 1
    assert json.loads(runs["student"]["config"])["student"]["value"]["meta_distiller"]["steps"] == 80
    uses = [call["input"] for call in server.calls["UseArtifact"]]
    used = [use["artifactID"] for use in uses if use["runName"] == runs["student"]["name"]]
    assert sorted(used) == [f"{runs['student']['groupName']}-{name}" for name in ("merger", "teachers-00")]


def test_offline_mode_needs_no_server(colours, tmp_path):
    flags = ("--meta_distiller.beta", 0, "--wandb.project", "trial", "--wandb.artifacts", "--report", "true")
    places = {f"WANDB_{name}_DIR": str(tmp_path) for name in ("CONFIG", "CACHE", "DATA")}
    finish(start("run", "--data", colours, "--out", tmp_path / "run", *TINY, *flags, environment=places))
    (record,) = (tmp_path / "run" / "wandb").glob("offline-run-*/*.wandb")
    assert b"student/test_accuracy" in record.read_bytes()
    assert list(record.parent.glob("files/media/images/report/confusion*.png"))


def test_unless_asked_wandb_is_never_started(cli, colours, tmp_path, monkeypatch):
    for entry in ("init", "login", "setup"):
        monkeypatch.delattr(wandb, entry)
    assert "wandb" not in cli("run", "--data", colours, "--out", tmp_path / "run", *TINY).err
    assert not list(tmp_path.rglob("wandb*"))
