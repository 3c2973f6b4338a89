"""Logistic regression on the teachers' out-of-bag probabilities."""

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from datamodules import ImageDataModule
from fewdistill.runs.folder import Run
from fewdistill_core.artifacts import PREDICTIONS
from fewdistill_core.errors import require
from fewdistill_core.scores import out_of_bag_vote

NEEDS_TEACHERS = True


def logits(run: Run, data: ImageDataModule) -> Tensor:
    saved = [run.artifact(job).tensors(PREDICTIONS) for job in run.teachers]
    test = torch.stack([teacher["test_logits"].softmax(1) for teacher in saved])
    held_out = out_of_bag_vote(
        [t["train_logits"] for t in saved], [t["bag"] for t in saved], torch.tensor(data.splits["train"].groups)
    )
    usable = held_out.isfinite().all(1)
    features, labels = held_out[usable].exp(), saved[0]["train_labels"][usable]
    require(
        len(labels.unique()) > 1, "stacking needs out-of-bag images of two classes; add images or teachers."
    )
    model = LogisticRegression(max_iter=1000).fit(features.numpy(), labels.numpy())
    probabilities = torch.zeros(test.shape[1:])
    probabilities[:, model.classes_] = torch.from_numpy(model.predict_proba(test.mean(0).numpy())).float()
    return probabilities.log()
