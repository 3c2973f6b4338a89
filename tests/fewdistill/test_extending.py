"""A source and a loss, each added in one short file."""

import json

import pytest

import fewdistill
from support.commands import manifest, weights


def history(run):
    return json.loads((run / "student" / "history.json").read_text())["rows"]


def test_a_third_source_is_weighed_recorded_learnt_from_and_reported(cli, run_copy, tmp_path):
    out = tmp_path / "run"
    cli(
        *("run", "--reuse", run_copy, "--out", out, "--report", "--meta_distiller.views", 2),
        *("--meta_distiller.class_path", "support.third_source.WithMeanColour"),
        *("--external", "small_resnet", "--meta_distiller.external_pretrained", "false"),
        *("--meta_distiller.soft_labels", 1, "--meta_distiller.embedding", 1, "--meta_distiller.weigh_sources"),
    )
    sources = manifest(out / "student")["sources"]
    assert list(sources) == ["merged", "external", "mean_colour"]
    assert sources["mean_colour"] == pytest.approx({"held_out_accuracy": 1, "trust": 1, "share_of_steps": 1})
    assert history(out)[0]["embedding_loss"] > 0 and list(run_copy.glob("cache/mean_colour-*/view-*"))
    assert "mean_colour" in (out / "report.html").read_text()


def test_a_new_loss_is_set_summed_and_trained_and_stays_out_of_the_student(cli, finished, colours, tmp_path):
    own = ("--meta_distiller.class_path", "support.new_loss.WithEarlyHead", "--meta_distiller.early_head", 3)
    cli("run", "--reuse", finished, "--out", tmp_path, *own, "--meta_distiller.steps", 40)
    first, *_, last = history(tmp_path)
    assert last["early_head_loss"] < first["early_head_loss"]
    assert abs(first["loss"] - sum(value for name, value in first.items() if name.endswith("_loss"))) < 1e-4
    assert len(weights(tmp_path)) == len(weights(finished))
    assert len(list(fewdistill.load_student(tmp_path).predict(colours))) == 30
