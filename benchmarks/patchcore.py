"""anomalib's PatchCore, with its default settings, on one folder's good training images. It prints JSON."""

import json
import sys
import time
from pathlib import Path

import torch
from anomalib.models import Patchcore
from PIL import Image
from sklearn.metrics import roc_auc_score
from torchvision.transforms.functional import to_tensor


@torch.no_grad()
def main(data: Path) -> None:
    torch.manual_seed(0)
    module = Patchcore()
    model, prepare = module.model, module.pre_processor.transform

    def image(file: Path) -> torch.Tensor:
        return prepare(to_tensor(Image.open(file).convert("RGB")))[None]

    model.train().feature_extractor.eval()
    for file in sorted(data.glob("train/good/*")):
        model(image(file))
    model.subsample_embedding(module.coreset_sampling_ratio)
    model.eval()
    files, scores, seconds = sorted(data.glob("test/*/*")), [], []
    for pixels in map(image, files):
        started = time.thread_time()
        scores.append(model(pixels).pred_score.item())
        seconds.append(time.thread_time() - started)
    auroc = roc_auc_score([file.parent.name != "good" for file in files], scores)
    print(json.dumps({"auroc": auroc, "ms": 1000 * sorted(seconds)[len(seconds) // 2]}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
