from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from fewdistill.settings.overrides import CONFIG
from fewdistill_core.errors import FewdistillError

if TYPE_CHECKING:
    from fewdistill_core.images.reading import Source

_CHECKED_IMAGES = 300


def export(model: Path, out: Path, format: Literal["onnx", "timm"] = "onnx", force: bool = False) -> None:
    """Write the student as an ONNX file or a timm folder, checked on the run's images.

        fewdistill export --model runs/photos --format onnx --out student.onnx

    Args:
        model: A run's or a student's folder.
        out: The file or folder to write.
        format: What to write.
        force: Replace files that fewdistill did not write.
    """
    from fewdistill_core.deploy.onnx_file import export_onnx
    from fewdistill_core.deploy.student import load_student
    from fewdistill_core.deploy.timm_folder import export_timm, suits_timms_transform

    write, student = export_onnx if format == "onnx" else export_timm, load_student(model)
    summary = f"Wrote {out}. {write(student, out, _samples(model.expanduser()), force)}"
    if format == "timm" and not suits_timms_transform(student):
        summary += (
            "\nThis student looks at a central crop, so follow the manual's steps and not timm's own transform."
        )
    if format == "timm" and student.network.head:
        summary += (
            f"\nCalled by itself, timm's model uses a plainer head{_cost_of_plain_head(student.manifest)}. "
        )
        summary += "The manual's steps use the student's own."
    print(summary)


def _cost_of_plain_head(manifest: dict[str, Any]) -> str:
    from fewdistill_core.artifacts import judged_split

    split = judged_split(manifest)
    if not split:
        return ", whose accuracy is unknown without held-out images"
    plain, own = (manifest["metrics"][f"{kind}{split}_accuracy"] for kind in ("plain_", ""))
    return f", which gets {plain:.1%} of the held-out images right against {own:.1%}"


def _samples(model: Path) -> "list[Source]":
    """None where the student has left its run, or the data has moved. Nothing is downloaded for this."""
    from fewdistill.settings.resolve import stored_settings
    from fewdistill.settings.schema import instantiate

    run = next((folder for folder in (model, model.resolve().parent) if (folder / CONFIG).is_file()), None)
    try:
        settings = stored_settings(run)["data"] if run else {}
        if not settings or settings["source"] in ("cifar10", "cub200"):
            return []
        entries = instantiate("data", settings).list_images()
    except FewdistillError:
        return []
    return [entry.source for entry in entries[:: max(1, len(entries) // _CHECKED_IMAGES)][:_CHECKED_IMAGES]]
