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
from fewdistill_core.fitting.probe import fit_probe
from fewdistill_core.images.reading import Reader
from fewdistill_core.networks import Network, NetworkSpec, build_network, freeze
from rows import ROWS, SETS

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


def cost(name: str, size: int, blocks: int | None, int8: bool = False) -> tuple[float, float]:
    return measured_cost(build_network(NetworkSpec(name, 10, size, blocks=blocks, reads_depths=True)), int8)


def measured(name: str, size: int, blocks: int | None, sets: list[list[list[Path]]]) -> dict[str, Any]:
    ms, mb = cost(name, size, blocks)
    row = {"name": name, "size": size, "blocks": blocks, "ms": round(ms, 1), "mb": round(mb, 1)}
    if sets:
        network = freeze(build_network(NetworkSpec(name, 0, size, blocks=blocks), pretrained=True))
        row["accuracy"] = round(mean(probe_accuracy(network, files) for files in sets), 1)
    print(row, flush=True)
    return row


def in_int8(row: dict[str, Any]) -> dict[str, Any]:
    """Its time is taken beside float's, since a kept row may be from another machine."""
    (float_ms, _), (ms, mb) = (cost(row["name"], row["size"], row["blocks"], int8) for int8 in (False, True))
    accuracy = row["accuracy"] - 100 * MOST_LOSS
    own = {"ms": row["ms"] * ms / float_ms, "mb": mb, "accuracy": accuracy}
    return row | {key: round(value, 1) for key, value in own.items()} | {"int8": True}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", type=Path, required=True)
    parser.add_argument("--keep", action="store_true", help="measure only the candidates that the file lacks")
    options, file = parser.parse_args(), CONFIGS / "students.yaml"
    sets = [ROWS[name].tuning_files(options.datasets) for name in SETS]
    old = yaml.safe_load(file.read_text())
    known = (old["default_budget"], *old["candidates"]) if options.keep else ()
    kept = {(own["name"], own["size"], own["blocks"], own.get("int8", False)): own for own in known}
    rows = [
        kept.get((*own, False)) or measured(*own, [] if own == YARDSTICK else sets)
        for own in (YARDSTICK, *CANDIDATES)
    ]
    twins = [own for own in rows if own["name"] == DINO and own["size"] in IN_INT8 and not own["blocks"]]
    rows += [kept.get((DINO, own["size"], None, True)) or in_int8(own) for own in twins]
    table = {"default_budget": rows[0], "candidates": rows[1:]}
    file.write_text(HEADER + yaml.safe_dump(table, sort_keys=False, default_flow_style=None, width=200))


if __name__ == "__main__":
    main()
