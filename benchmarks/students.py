"""Write configs/students.yaml: each candidate's cost, and its probe's accuracy on the tuning images."""

from argparse import ArgumentParser
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import torch
import yaml

from fewdistill.settings.overrides import CONFIGS
from fewdistill_core.batches import to_images
from fewdistill_core.deploy.int8 import MOST_LOSS
from fewdistill_core.deploy.latency import measured_cost
from fewdistill_core.images.reading import Reader
from fewdistill_core.networks import Network, NetworkSpec, build_network, freeze
from fewdistill_core.sources.probe import fit_probe
from rows import ROWS

YARDSTICK = ("resnet18.a1_in1k", 112, None)
DINO = "vit_small_patch14_dinov2.lvd142m"
CANDIDATES = [
    *(("mobilenetv4_conv_small.e2400_r224_in1k", size, None) for size in (128, 224)),
    *(("mobilenetv3_large_100.ra_in1k", size, None) for size in (160, 224)),
    *(("tf_efficientnet_b0.ns_jft_in1k", size, None) for size in (128, 160, 192)),
    (DINO, 112, 9),
    *((DINO, size, None) for size in (112, 168, 224)),
]
IN_INT8 = (112, 168, 224)  # DINOv2's sizes; the other networks are small as they are, and get no quicker
SETS = ("cifar", "eurosat", "cub", "trashnet", "dtd")
IMAGES_PER_SET = 300
HEADER = """\
# The default recipe's candidates, all under the Apache 2.0 licence. benchmarks/students.py writes this file.
# ms: one image on one thread of onnxruntime, on one machine. mb: the ONNX file with ten classes.
# accuracy: of a linear classifier on the frozen network, held out, as a mean over five public sets.
# int8: the costs are those of `export --int8`, and the accuracy is float's less the point that it may lose.
"""


@torch.no_grad()
def probe_accuracy(network: Network, files: list[list[Path]]) -> float:
    per_class = IMAGES_PER_SET // len(files)
    pixels = np.stack([Reader().pixels(file, network.image_size) for own in files for file in own[:per_class]])
    vectors = torch.cat([network(to_images(part)).pooled() for part in torch.tensor(pixels).split(16)])
    labels = torch.arange(len(files)).repeat_interleave(per_class)
    held_out = fit_probe(vectors, labels, len(files), network.widths).held_out
    return 100 * (held_out.argmax(1) == labels).float().mean().item()


def measured(
    name: str, size: int, blocks: int | None, int8: bool, sets: list[list[list[Path]]]
) -> dict[str, Any]:
    ms, mb = measured_cost(build_network(NetworkSpec(name, 10, size, blocks=blocks, reads_depths=True)), int8)
    row = {"name": name, "size": size, "blocks": blocks, "ms": round(ms, 1), "mb": round(mb, 1)}
    if int8:
        return row | {"int8": True}
    if sets:
        network = freeze(build_network(NetworkSpec(name, 0, size, blocks=blocks), pretrained=True))
        row["accuracy"] = round(mean(probe_accuracy(network, files) for files in sets), 1)
    print(row, flush=True)
    return row


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", type=Path, required=True)
    parser.add_argument("--keep", action="store_true", help="measure only the candidates that the file lacks")
    options, file = parser.parse_args(), CONFIGS / "students.yaml"
    sets = [ROWS[name].tuning_files(options.datasets) for name in SETS]
    old = yaml.safe_load(file.read_text())
    known = (old["default_budget"], *old["candidates"]) if options.keep else ()
    kept = {(own["name"], own["size"], own["blocks"], own.get("int8", False)): own for own in known}
    wanted = [(*own, False) for own in (YARDSTICK, *CANDIDATES)] + [
        (DINO, size, None, True) for size in IN_INT8
    ]
    rows = [kept.get(own) or measured(*own, [] if own[:3] == YARDSTICK else sets) for own in wanted]
    for row in (own for own in rows if own.get("int8")):
        twin = next(own for own in rows if all(own[key] == row[key] for key in ("name", "size", "blocks")))
        row["accuracy"] = round(twin["accuracy"] - 100 * MOST_LOSS, 1)
    table = {"default_budget": rows[0], "candidates": rows[1:]}
    file.write_text(HEADER + yaml.safe_dump(table, sort_keys=False, default_flow_style=None, width=200))


if __name__ == "__main__":
    main()
