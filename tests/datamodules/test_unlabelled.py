import numpy as np
import pytest
import torch

from datamodules import FolderDataModule
from datamodules.loaders import Feed
from fewdistill_core.errors import FewdistillError
from support.pictures import class_folders, picture, save


def loaded(source, unlabelled, **settings):
    data = FolderDataModule(str(source), unlabelled=unlabelled and str(unlabelled), image_size=8, **settings)
    data.load()
    return data


def test_they_change_no_split_and_never_hold_a_test_image(colours):
    plain, data = loaded(colours, None, per_class=2), loaded(colours, colours, per_class=2)
    assert data.fingerprint == plain.fingerprint
    assert len(data.unlabelled) == 30 - len(data.splits["train"]) - len(data.splits["test"]) < 24
    assert "are validation or test images" in "".join(data.notes)


def test_the_training_images_that_per_class_leaves_out_can_serve(tmp_path):
    class_folders(tmp_path / "train")
    class_folders(tmp_path / "test", first=50)
    assert len(loaded(tmp_path, tmp_path / "train", per_class=2).unlabelled) == 24


def test_a_folder_of_them_among_the_classes_is_no_class(tmp_path):
    save(picture("red", 99), class_folders(tmp_path) / "to sort" / "day 1" / "a.png")
    data = loaded(tmp_path, tmp_path / "to sort")
    assert data.class_names == ["blue", "green", "red"] and len(data.unlabelled) == 1


@pytest.mark.parametrize(("per_class", "others", "labelled"), [(1, 40, 2), (8, 1, 7), (4, 12, 4)])
def test_an_epoch_shows_every_image_and_every_batch_has_labels(colours, tmp_path, per_class, others, labelled):
    data = loaded(colours, class_folders(tmp_path, {"red": others}, 50), per_class=per_class, batch_size=8)
    data = data.feeding(Feed(unlabelled=True))
    batches = list(data.train_dataloader())
    assert {int((batch.labels >= 0).sum()) for batch in batches} == {labelled}
    assert {index for batch in batches for index in batch.indices} == set(range(3 * per_class + others))
    assert all((batch.images[batch.labels < 0].mean((2, 3)).argmax(1) == 0).all() for batch in batches)


def test_the_student_and_the_external_network_see_the_same_remixes(colours, tmp_path):
    data = loaded(colours, class_folders(tmp_path, first=50), per_class=2, batch_size=8)
    data = data.feeding(Feed(unlabelled=True, remixes=21))
    batches, whole = data.train_dataloader(), data.whole_images(8, True, 21).at(np.arange(57))
    seen = {index for batch in batches for index in batch.indices}
    assert seen == set(range(6 + 30 + 21)) == set(range(len(whole)))
    for batch in batches:
        assert ((batch.labels < 0).numpy() == (batch.indices >= 6)).all()
        torch.testing.assert_close(batches.examples.batch(batch.indices).images, whole[batch.indices])


def test_teachers_never_see_them(colours, tmp_path):
    data = loaded(colours, class_folders(tmp_path, first=50))
    data = data.bag(0)
    assert all((batch.labels >= 0).all() for batch in data.train_dataloader())


def test_a_missing_or_empty_folder_and_an_unreadable_file_are_named(colours, tmp_path):
    for folder, cause in {tmp_path / "absent": "not a folder", tmp_path: "holds no images"}.items():
        with pytest.raises(FewdistillError, match=cause):
            loaded(colours, folder)
    (tmp_path / "cut.png").write_bytes(b"\x89PNG")
    with pytest.raises(FewdistillError, match=r"cut\.png"):
        loaded(colours, tmp_path)
