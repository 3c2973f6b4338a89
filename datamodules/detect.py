"""Which DataModule a value of `--data` means."""

from pathlib import Path

from datamodules.base import ImageDataModule
from datamodules.cifar10 import CIFAR10DataModule
from datamodules.cub200 import CUB200DataModule
from datamodules.digits import DigitsDataModule
from datamodules.folder import FolderDataModule
from datamodules.manifest import ManifestDataModule
from datamodules.manifests.table import SUFFIXES
from fewdistill_core.errors import require, suggestion

NAMED: dict[str, type[ImageDataModule]] = {
    "digits": DigitsDataModule,
    "cub200": CUB200DataModule,
    "cifar10": CIFAR10DataModule,
}


def datamodule_for(source: str) -> type[ImageDataModule]:
    if source in NAMED:
        return NAMED[source]
    path = Path(source)
    require(
        path.exists(),
        f"There is no file or folder {source}.{suggestion(path.name, set(NAMED) - {path.name})} "
        f"--data takes a folder, a CSV manifest, or one of {', '.join(NAMED)}.",
    )
    if not path.is_dir():
        require(
            path.suffix.lower() in SUFFIXES,
            f"{path} is neither a folder nor a label file. Unpack an archive; save a spreadsheet as CSV.",
        )
        return ManifestDataModule
    if CUB200DataModule.holds(path):
        return CUB200DataModule
    return CIFAR10DataModule if CIFAR10DataModule.holds(path) else FolderDataModule
