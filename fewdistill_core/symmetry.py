"""Whether the pictures of a class have a usual side or a usual way up, judged from labelled examples."""

import torch
import torch.nn.functional as F
from torch import Tensor


def asymmetry(plain: Tensor, changed: Tensor, labels: Tensor) -> float:
    """How alike a change, such as mirroring, moves the embeddings of a class: a mean cosine over its pairs.

    Where a changed picture is as likely as the original, the moves cancel and this is about 0.
    """
    fellows = (labels[:, None] == labels) & ~torch.eye(len(labels), dtype=torch.bool)
    moves = F.normalize(changed - plain)
    return (moves @ moves.T)[fellows].mean().item()
