"""Logistic regression on the teachers' out-of-bag probabilities."""

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from datamodules import ImageDataModule
from fewdistill.run_folder import Run
from fewdistill_core.artifacts import PREDICTIONS
from fewdistill_core.errors import require

NEEDS_TEACHERS = True


def logits(run: Run, data: ImageDataModule) -> Tensor:
    saved = [run.artifact(job).tensors(PREDICTIONS) for job in run.teachers]
    train, test = (torch.stack([t[f"{split}_logits"].softmax(1) for t in saved]) for split in ("train", "test"))
    # A training image is described only by the teachers that never saw it.
    unseen = torch.stack([torch.ones(train.shape[1]).index_fill(0, t["bag"], 0) for t in saved])  # (J, N)
    usable = unseen.any(0)
    features = torch.einsum("jn,jnc->nc", unseen, train)[usable] / unseen.sum(0)[usable, None]
    labels = saved[0]["train_labels"][usable]
    require(
        len(labels.unique()) > 1, "stacking needs out-of-bag images of two classes; add images or teachers."
    )
    model = LogisticRegression(max_iter=1000).fit(features.numpy(), labels.numpy())
    probabilities = torch.zeros(test.shape[1:])
    probabilities[:, model.classes_] = torch.from_numpy(model.predict_proba(test.mean(0).numpy())).float()
    return probabilities.log()
