"""Writing and claiming files so that a kill, a full disk or a second job cannot corrupt them."""

import hashlib
import json
import logging
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from fewdistill_core.errors import FewdistillError

log = logging.getLogger("fewdistill")

_SAMPLED = 2**16  # bytes at the start, the middle and the end of a file


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Give a stream whose content appears at `path` whole or not at all."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise FewdistillError(
            f"Cannot write {path}: {error.strerror or error}. "
            "Earlier work is intact; repeat the command once the file can be written."
        ) from error


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_write(path) as stream:
        stream.write(content)


def write_json(path: Path, content: Any) -> None:
    write_bytes(path, (json.dumps(content, indent=1) + "\n").encode())


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise damaged(path, "it is not valid JSON") from error


def damaged(path: Path, cause: str) -> FewdistillError:
    return FewdistillError(
        f"{path} is damaged: {cause}. Restore it, or delete {path.parent} and repeat the command that made it."
    )


def remove_partial_files(folder: Path, name: str = "*") -> None:
    """Clear what killed writers left. The caller must hold the claim on those files."""
    for partial in folder.glob(f".{name}.*.partial"):
        partial.unlink(missing_ok=True)


@contextmanager
def claim(lock_file: Path, waiting_for: str | None = None) -> Iterator[None]:
    """Hold a lock that the operating system releases when its holder dies."""
    lock = FileLock(lock_file)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        if waiting_for:
            log.info("Another job is working on %s; waiting for it.", waiting_for)
        lock.acquire(poll_interval=0.2)
    try:
        yield
    finally:
        lock.release()


def is_claimed(lock_file: Path) -> bool:
    if not lock_file.exists():
        return False
    try:
        with FileLock(lock_file, blocking=False):
            return False
    except Timeout:
        return True


def digest_of(*parts: Any) -> str:
    """A short, stable hash of JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def content_of(place: str) -> str:
    """A file's size and a quick hash; nothing where there is no such file."""
    if not os.path.isfile(place):  # noqa: PTH113 (Path's raises on an overlong name)
        return ""
    size, digest = Path(place).stat().st_size, hashlib.sha256()
    with Path(place).open("rb") as stream:
        for start in (0, size // 2, max(0, size - _SAMPLED)):
            stream.seek(start)
            digest.update(stream.read(_SAMPLED))
    return f"{size}:{digest.hexdigest()[:24]}"
