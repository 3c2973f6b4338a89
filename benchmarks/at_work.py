"""`predict` on a large folder, through kills, and `serve` with one client and with many."""

import asyncio
import http.client
import random
import re
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser
from pathlib import Path
from statistics import median

import aiohttp
import numpy as np
import onnxruntime
from page import PAGE, Cells, table, write_table

from fewdistill.predicting.loading import open_predictor
from fewdistill_core.deploy.light import as_inputs
from timing import seconds

COMMAND = [sys.executable, "-m", "fewdistill"]
KILLS, KILLED_FILES, PREPARED, CLIENTS, POSTS = 20, 5000, 2000, 50, 300


def linked(photos: list[Path], count: int, folder: Path) -> Path:
    """Fill a folder tree with so many links to those photos."""
    for number in range(count):
        photo, link = photos[number % len(photos)], folder / f"{number // 1000:03}" / f"{number:06}"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.with_suffix(photo.suffix).symlink_to(photo.resolve())
    return folder


def predicting(model: Path, images: Path, out: Path) -> subprocess.Popen[bytes]:
    flags = ["--model", str(model), "--images", str(images), "--out", str(out)]
    return subprocess.Popen([*COMMAND, "predict", *flags], stderr=subprocess.DEVNULL)


def rows_in(out: Path) -> int:
    return out.read_bytes().count(b"\n") - 1 if out.exists() else 0


def wait_for(rows: int, out: Path) -> None:
    """Wait for so many rows. It reads each byte once, so as to take no time from `predict`."""
    while not out.exists():
        time.sleep(0.25)
    with out.open("rb") as stream:
        missing = rows + 1
        while (missing := missing - stream.read().count(b"\n")) > 0:
            time.sleep(0.25)


def memory_at(process: subprocess.Popen[bytes], out: Path, rows: int) -> float:
    """Wait for so many rows, and return the process's peak memory in MB."""
    wait_for(rows, out)
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]) / 1000


def bare_rate(model: Path, photos: list[Path]) -> float:
    """Images a second in onnxruntime, on prepared ones, at the batch size that suits it best."""
    student, session = open_predictor(model), onnxruntime.InferenceSession(model / "student" / "student.onnx")
    pixels = np.stack([student.pixels(photo) for photo in photos[:PREPARED]])

    def rate(batch: int) -> float:
        batches = (as_inputs(pixels[at : at + batch]) for at in range(0, len(pixels), batch))
        return len(pixels) / sum(seconds(lambda own=own: session.run(None, own)) for own in batches)  # type: ignore[misc]

    return max(map(rate, (1, 8)))


def large_folder(model: Path, photos: list[Path], count: int, scratch: Path) -> tuple[float, list[Cells]]:
    """Return `predict`'s rate, and the table's rows. It is killed at 90%, and then goes on."""
    images, out, bare = linked(photos, count, scratch / "many"), scratch / "many.csv", bare_rate(model, photos)
    started, process = time.monotonic(), predicting(model, images, out)
    early, late = (memory_at(process, out, int(share * count)) for share in (0.1, 0.9))
    process.kill()
    process.wait()
    done = rows_in(out)
    rate = done / (time.monotonic() - started)
    started, process = time.monotonic(), predicting(model, images, out)
    wait_for(done + 1, out)
    pause = time.monotonic() - started
    assert not process.wait() and rows_in(out) == count
    return rate, [
        [f"`predict` on {count:,} files", f"{rate:.0f} a second, which is {rate / bare:.2f} of onnxruntime's"],
        ["its memory at 10% and at 90%", f"{early:.0f} and {late:.0f} MB"],
        ["the first new row after a kill at 90%", f"{pause:.1f} s"],
    ]


def after_kills(model: Path, photos: list[Path], scratch: Path) -> Cells:
    images = linked(photos, KILLED_FILES, scratch / "some")
    calm, killed, moments = scratch / "calm.csv", scratch / "killed.csv", random.Random(0)
    predicting(model, images, calm).wait()
    for _ in range(KILLS):
        process = predicting(model, images, killed)
        time.sleep(moments.uniform(0.2, 1.5))
        assert process.poll() is None, "It finished before the last kill."
        process.kill()
        process.wait()
    assert rows_in(killed) > 0, "Every kill came before the first row."
    predicting(model, images, killed).wait()
    outcome = "the same as" if killed.read_bytes() == calm.read_bytes() else "**other than**"
    return [f"the rows after {KILLS} kills at random moments", f"{outcome} a calm run's"]


def overhead_ms(model: Path, port: int, photos: list[Path]) -> float:
    """The median time of a post, less that of decoding the same photo and running the model."""
    student, connection = open_predictor(model), http.client.HTTPConnection("127.0.0.1", port)

    def post(photo: Path) -> None:
        connection.request("POST", "/predict", photo.read_bytes())
        assert b'"label"' in connection.getresponse().read()

    def overhead(photo: Path) -> float:
        return seconds(lambda: post(photo)) - seconds(lambda: student.predict_one(photo))

    return 1000 * median(map(overhead, photos[:POSTS]))


async def crowd(port: int, photos: list[Path], duration: float) -> tuple[float, int]:
    """Return the answers a second that many clients get, and how many posts fail."""
    bodies, statuses, started = [photo.read_bytes() for photo in photos[:POSTS]], [], time.monotonic()

    async def client(session: aiohttp.ClientSession) -> None:
        while time.monotonic() < started + duration:
            async with session.post(f"http://127.0.0.1:{port}/predict", data=random.choice(bodies)) as answer:
                await answer.read()
                statuses.append(answer.status)

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(client(session) for _ in range(CLIENTS)))
    return statuses.count(200) / (time.monotonic() - started), len(statuses) - statuses.count(200)


def serving(model: Path, photos: list[Path], predict_rate: float) -> list[Cells]:
    command = [*COMMAND, "serve", "--model", str(model), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            port = int(re.findall(r":(\d+)/", server.stdout.readline())[0])
            overhead, (rate, errors) = overhead_ms(model, port, photos), asyncio.run(crowd(port, photos, 60))
        finally:
            server.terminate()
    return [
        ["`serve`, one client", f"{overhead:.1f} ms over decoding and the model"],
        [
            f"`serve`, {CLIENTS} clients for a minute",
            f"{rate / predict_rate:.2f} of `predict`'s rate, {errors} errors",
        ],
    ]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True, help="a run's folder")
    parser.add_argument("--photos", type=Path, required=True, help="a folder tree of small JPEG files")
    parser.add_argument("--files", type=int, default=100_000)
    options = parser.parse_args()
    photos = sorted(options.photos.rglob("*.jpg"))
    with tempfile.TemporaryDirectory() as scratch:
        rate, rows = large_folder(options.model, photos, options.files, Path(scratch))
        print(rows, flush=True)
        rows.append(after_kills(options.model, photos, Path(scratch)))
    rows += serving(options.model, photos, rate)
    write_table("benchmarks/at_work.py", table(["what", "measured"], rows), PAGE.with_name("speed.md"))


if __name__ == "__main__":
    main()
