"""Write configs/students.yaml: each candidate's cost, and its probe's accuracy on the tuning images."""

from argparse import ArgumentParser
from pathlib import Path
from statistics import mean

import numpy as np
import torch
import yaml

from fewdistill.settings.overrides import CONFIGS
from fewdistill_core.batches import to_images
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
    *(("efficientnet_b0.ra_in1k", size, None) for size in (160, 192)),
    (DINO, 112, 9),
    *((DINO, size, None) for size in (112, 168, 224)),
]
SETS = ("cifar", "eurosat", "cub", "trashnet", "dtd")
IMAGES_PER_SET = 300
HEADER = """\
# The default recipe's candidates, all under the Apache 2.0 licence. benchmarks/students.py writes this file.
# ms: one image on one thread of onnxruntime, on one machine. mb: the ONNX file with ten classes.
# accuracy: of a linear classifier on the frozen network, held out, as a mean over five public sets.
"""


@torch.no_grad()
def probe_accuracy(network: Network, files: list[list[Path]]) -> float:
    per_class = IMAGES_PER_SET // len(files)
    pixels = np.stack([Reader().pixels(file, network.image_size) for own in files for file in own[:per_class]])
    vectors = torch.cat([network(to_images(part)).pooled() for part in torch.tensor(pixels).split(16)])
    labels = torch.arange(len(files)).repeat_interleave(per_class)
    held_out = fit_probe(vectors, labels, len(files), network.widths).held_out
    return 100 * (held_out.argmax(1) == labels).float().mean().item()


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", type=Path, required=True)
    parser.add_argument("--costs_only", action="store_true", help="keep the accuracies that the file has")
    options, file = parser.parse_args(), CONFIGS / "students.yaml"
    sets = [ROWS[name].tuning_files(options.datasets) for name in SETS]
    rows = []
    for name, size, blocks in [YARDSTICK, *CANDIDATES]:
        ms, mb = measured_cost(build_network(NetworkSpec(name, 10, size, blocks=blocks, reads_depths=True)))
        rows.append({"name": name, "size": size, "blocks": blocks, "ms": round(ms, 1), "mb": round(mb, 1)})
    for number, row in enumerate(rows[1:]):
        if options.costs_only:
            row["accuracy"] = yaml.safe_load(file.read_text())["candidates"][number]["accuracy"]
        else:
            name, size, blocks = CANDIDATES[number]
            network = freeze(build_network(NetworkSpec(name, 0, size, blocks=blocks), pretrained=True))
            row["accuracy"] = round(mean(probe_accuracy(network, files) for files in sets), 1)
        print(row, flush=True)
    table = {"default_budget": rows[0], "candidates": rows[1:]}
    file.write_text(HEADER + yaml.safe_dump(table, sort_keys=False, default_flow_style=None, width=200))


if __name__ == "__main__":
    main()
