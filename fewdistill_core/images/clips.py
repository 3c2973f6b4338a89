"""Sampling the frames of videos and animations."""

import itertools
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageSequence

from fewdistill_core.errors import require
from fewdistill_core.images.reading import ANIMATIONS, naming_failures, opened

ORIGIN = "fewdistill origin"  # in the `info` of a frame
_VIDEO_SUFFIXES = {
    ".mp4",
    ".m4v",
    ".mov",
    ".avi",
    ".mkv",
    ".webm",
    ".mpg",
    ".mpeg",
    ".mts",
    ".m2ts",
    ".wmv",
    ".3gp",
}
_STILL_SUFFIXES = {".jpg", ".jpeg", ".tif", ".tiff"}  # which need not be opened to tell
# Named so that a playlist with a video's suffix cannot make FFmpeg open other files or addresses.
_CONTAINERS = "mov,avi,matroska,mpeg,mpegts,asf"
_SLACK = 1.0  # seconds, by which a whole clip may fall short of its declared length
Frames = Iterator[tuple[float, Callable[[], Image.Image]]]  # each one's time, and what makes its picture


class Origin(NamedTuple):
    """The file that a picture came from, and its time in a clip."""

    path: Path
    seconds: float


def is_video_name(path: Path) -> bool:
    return path.suffix.lower() in _VIDEO_SUFFIXES


def is_clip(path: Path) -> bool:
    if is_video_name(path) or path.suffix.lower() in _STILL_SUFFIXES:
        return is_video_name(path)
    with naming_failures(path), opened(path) as image:
        return image.format in ANIMATIONS and getattr(image, "is_animated", False)


def frames_of(path: Path, fps: float) -> Iterator[Image.Image]:
    """Give the first frame of each 1/fps seconds, upright and with its `ORIGIN`."""
    require(
        not is_video_name(path) or find_spec("av"),
        f"{path} is a video, which needs PyAV: pip install av, or install fewdistill[video].",
    )
    taken = -1
    with naming_failures(path):
        for seconds, picture in _of_video(path) if is_video_name(path) else _of_animation(path):
            if (turn := int(seconds * fps + 1e-6)) > taken:
                taken, frame = turn, picture()
                frame.info[ORIGIN] = Origin(path, seconds)
                yield frame
        if taken < 0:
            raise ValueError("it holds no frame")


def _of_video(path: Path) -> Frames:
    import av

    def upright(frame: Any) -> Callable[[], Image.Image]:
        return lambda: frame.to_image().rotate(frame.rotation, expand=True)

    with (
        path.open("rb") as stream,
        av.open(stream, "r", options={"format_whitelist": _CONTAINERS}) as container,
    ):
        if not container.streams.video:
            raise ValueError("it holds no video")
        video, start, end = container.streams.video[0], None, 0.0
        numbers = itertools.count()
        for packet in container.demux():
            if packet.pts is not None and packet.time_base:
                end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            for frame in packet.decode() if packet.stream is video else ():
                assert isinstance(frame, av.VideoFrame)
                number = next(numbers)
                seconds = frame.time if frame.time is not None else number / float(video.guessed_rate or 25)
                start, end = seconds if start is None else start, max(end, seconds)
                yield seconds - start, upright(frame)
        # Some containers just end where a file was cut.
        if (declared := (container.duration or 0) / av.time_base) > end + _SLACK:
            raise ValueError(f"it ends after {end:.1f} of its {declared:.1f} seconds")


def _of_animation(path: Path) -> Frames:
    with opened(path) as image:
        seconds = 0.0
        for frame in ImageSequence.Iterator(image):
            frame.load()  # WebP knows a frame's duration only then
            yield seconds, frame.copy
            seconds += (frame.info.get("duration") or 100) / 1000  # as browsers play one without
