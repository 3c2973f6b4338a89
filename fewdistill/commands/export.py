"""`fewdistill export`: write the student for another runtime, checked on the run's own images."""

from pathlib import Path

from fewdistill.settings.overrides import CONFIG
from fewdistill.settings.resolve import stored_settings
from fewdistill.settings.schema import instantiate
from fewdistill_core.deploy.onnx_file import export_onnx
from fewdistill_core.deploy.student import load_student
from fewdistill_core.deploy.timm_folder import export_timm, suits_timms_transform
from fewdistill_core.errors import FewdistillError
from fewdistill_core.images.reading import Source

_CHECKED_IMAGES = 300


def export(model: Path, file_format: str, out: Path, force: bool) -> str:
    write = export_onnx if file_format == "onnx" else export_timm
    student = load_student(model)
    summary = f"Wrote {out}. {write(student, out, _samples(model.expanduser()), force)}"
    if file_format == "timm" and not suits_timms_transform(student):
        summary += (
            "\nThis student looks at a central crop, so follow the manual's steps and not timm's own transform."
        )
    return summary


def _samples(model: Path) -> list[Source]:
    """None where the student has left its run, or the data has moved. Nothing is downloaded for this."""
    run = next((folder for folder in (model, model.resolve().parent) if (folder / CONFIG).is_file()), None)
    try:
        settings = stored_settings(run)["data"] if run else {}
        if not settings or settings["source"] in ("cifar10", "cub200"):
            return []
        entries = instantiate("data", settings).list_images()
    except FewdistillError:
        return []
    return [entry.source for entry in entries[:: max(1, len(entries) // _CHECKED_IMAGES)][:_CHECKED_IMAGES]]
