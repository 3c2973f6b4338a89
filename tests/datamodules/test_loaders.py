from dataclasses import replace

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from datamodules.loaders import EvaluationBatches, Feed, Members, Pixels, TrainingBatches
from fewdistill_core.images.augment import Augmentation


def examples(count, batch_size, rank=0, ranks=1):
    store = np.random.default_rng(0).integers(0, 255, (count, 8, 8, 3), np.uint8)
    positions = np.arange(count)
    return Members(
        Pixels(store, torch.device("cpu")), positions, positions, positions, positions, batch_size, rank, ranks
    )


def training(found, views=0):
    return TrainingBatches(found, Augmentation(0.5, True, 0.1), 0, Feed("test", views=views))


@given(st.integers(2, 40), st.integers(2, 16), st.integers(1, 3))
def test_an_epoch_covers_every_image_and_has_no_batch_of_one(count, batch_size, ranks):
    loaders = [training(examples(count, batch_size, rank, ranks)) for rank in range(ranks)]
    batches = [loader.at(step) for loader in loaders for step in range(len(loader))]
    assert {int(label) for batch in batches for label in batch.labels} == set(range(count))
    assert min(len(batch.images) for batch in batches) >= 2


@given(st.integers(1, 40), st.integers(2, 16), st.integers(1, 3))
def test_evaluation_counts_each_image_once_in_equally_many_batches(count, batch_size, ranks):
    shares = [
        list(EvaluationBatches(examples(count, batch_size, rank, ranks), 1, np.arange(count)))
        for rank in range(ranks)
    ]
    assert sorted(int(label) for share in shares for batch in share for label in batch.labels) == [
        *range(count)
    ]
    assert len({len(share) for share in shares}) == 1


def test_a_batch_shows_the_view_that_was_recorded():
    loader = training(examples(10, 4), views=2)
    recorded = [torch.cat(list(loader.images_of_view(view))) for view in range(2)]
    assert not torch.equal(*recorded)
    batches = [loader.at(step) for step in range(12)]
    assert [batch.view for batch in batches[::3]] == [0, 1, 0, 1]
    for batch in batches:
        torch.testing.assert_close(batch.images, recorded[batch.view][batch.indices])


def test_at_thirty_to_one_the_rare_class_fills_half_of_the_batches_with_views_that_differ():
    lopsided = examples(62, 16)
    lopsided.labels = lopsided.classes = (np.arange(62) < 2).astype(int)
    batches = [replace(training(lopsided), balance=True).at(step) for step in range(40)]
    rare = torch.cat([batch.images[batch.labels == 1] for batch in batches])
    assert 0.45 < len(rare) / (40 * 16) < 0.55 and len(rare.unique(dim=0)) == len(rare)
