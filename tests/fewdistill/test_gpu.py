"""The commands on a CUDA GPU, in each precision."""

import json

import pytest
import safetensors.torch
import torch

from support.commands import TINY, before_each_step, finish, lessons_of, start, weights
from support.networks import flat

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
ON_GPU = (*TINY, "--trainer.accelerator", "cuda", "--teacher.steps", 30)
EXTERNAL = ("--external", "small_resnet", "--meta_distiller.external_pretrained", "false")
MODES = {
    "recorded_maps": ("--meta_distiller.views", 2, "--meta_distiller.hypergradient", "exact"),
    "whole_images": (
        *("--meta_distiller.external_once", "--meta_distiller.gamma", 0, "--meta_distiller.remixes", 20),
        *("--meta_distiller.soft_labels", 1, "--meta_distiller.embedding", 1, "--meta_distiller.weigh_sources"),
        *("--meta_distiller.optimizer", "adamw", "--meta_distiller.lr", 0.01, "--meta_distiller.views", 0),
    ),
}
PRECISIONS = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16, "32-true": torch.float32}


def accuracy(run):
    return json.loads((run / "metrics.json").read_text())["student"]["test_accuracy"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_run_learns_on_the_gpu_in_the_precision_asked_for(
    cli, colours, tmp_path, monkeypatch, precision, mode
):
    lessons = lessons_of(monkeypatch)
    flags = (*ON_GPU, *EXTERNAL, *MODES[mode], "--trainer.precision", precision, "--report", "true")
    cli("run", "--data", colours, "--out", tmp_path, *flags, "--meta_distiller.steps", 120)
    seen = {(lesson.student.logits.device.type, lesson.student.logits.dtype) for lesson in lessons}
    assert seen == {("cuda", PRECISIONS[precision])}
    assert accuracy(tmp_path) > 0.8 and (tmp_path / "report.html").is_file()


def test_what_two_workers_train_on_the_gpu_predicts_without_one(cli, colours, tmp_path):
    cli("run", "--data", colours, "--out", tmp_path, *ON_GPU, "--workers", 2, "--meta_distiller.steps", 40)
    no_gpu = {"CUDA_VISIBLE_DEVICES": ""}
    rows = finish(start("predict", "--model", tmp_path, "--images", colours / "red", environment=no_gpu))
    assert rows.count(".png,red,") == 10


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_stopped_student_resumes_on_the_gpu(cli, colours, tmp_path, monkeypatch, precision):
    """A GPU's sums come in no fixed order, so the two students are close and not identical."""
    flags = ("--data", colours, *ON_GPU, "--trainer.precision", precision, "--checkpoint_seconds", 0)
    flags += ("--meta_distiller.steps", 40)
    cli("run", "--out", tmp_path / "whole", *flags)
    steps = []

    def stop_once(student, _):
        steps.append(student.global_step)
        if len(steps) == 26:
            raise InterruptedError

    before_each_step(monkeypatch, stop_once)
    cli("run", "--out", tmp_path / "stopped", "--reuse", tmp_path / "whole", status=1)
    cli("run", "--out", tmp_path / "stopped")
    assert steps == [*range(26), *range(25, 40)]
    whole, resumed = (
        flat(t for _, t in sorted(safetensors.torch.load(weights(tmp_path / name)).items()) if t.ndim > 1)
        for name in ("whole", "stopped")
    )
    assert (resumed - whole).norm() < 0.02 * whole.norm()


def test_a_deterministic_run_repeats_on_the_gpu(colours, tmp_path):
    flags = ("--data", colours, *ON_GPU, "--trainer.deterministic", "true", "--meta_distiller.pairs", "all")
    for name in ("first", "second"):  # in processes of their own, as the setting is global
        finish(start("run", "--out", tmp_path / name, *flags))
    assert weights(tmp_path / "first") == weights(tmp_path / "second")
