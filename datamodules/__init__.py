"""DataModules: each lists its images, and all share splitting, bootstrap and class subsampling."""

from datamodules.base import ImageDataModule
from datamodules.cifar10 import CIFAR10DataModule
from datamodules.cub200 import CUB200DataModule
from datamodules.digits import DigitsDataModule
from datamodules.entries import Entry
from datamodules.folder import FolderDataModule
from datamodules.manifest import ManifestDataModule

__all__ = [
    "CIFAR10DataModule",
    "CUB200DataModule",
    "DigitsDataModule",
    "Entry",
    "FolderDataModule",
    "ImageDataModule",
    "ManifestDataModule",
]
