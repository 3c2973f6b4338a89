"""The labelling page's file, against spreadsheets and kills; and what a run makes of it."""

import pytest

from datamodules import FolderDataModule, ManifestDataModule
from fewdistill.labelling.label_file import Label, LabelFile
from fewdistill_core.errors import FewdistillError
from support.pictures import class_folders


@pytest.fixture
def file(tmp_path):
    (labels := LabelFile(tmp_path / "labels.csv")).refresh()
    labels.write({"a.png": Label("cat"), "b.png": Label("007"), "=c.png": Label("=dog", True)})
    return labels


def names(labels):
    labels.refresh()
    return {path: label.name for path, label in labels.labels.items() if label.name}


def test_it_is_a_plain_manifest_whose_names_stay_text(file):
    assert (
        file.file.read_text()
        == "path,label,accepted_guess,step\na.png,cat,,1\nb.png,007,,2\n'=c.png,'=dog,accepted,3\n"
    )


@pytest.mark.parametrize("is_restarted", [False, True])
def test_a_spreadsheet_that_saves_old_rows_loses_no_later_label_and_its_edits_count(file, is_restarted):
    opened = file.file.read_text()
    file.write({"a.png": Label("lion"), "d.png": Label("cat")})
    edited = (
        opened.replace("007", "7")
        .replace("'=dog", "wolf")
        .replace("step", "step,My note")
        .replace(",1\n", ",1,blurred\n")
    )
    file.file.write_text(edited.replace(",", ";"), "utf-8-sig", newline="\r\n")
    file = LabelFile(file.file) if is_restarted else file
    assert names(file) == {"a.png": "lion", "b.png": "007", "=c.png": "wolf", "d.png": "cat"}
    assert not file.labels["=c.png"].is_guess
    assert "a.png,lion,,4,blurred" in file.file.read_text() and "d.png,cat" in file.file.read_text()


def test_a_row_that_is_deleted_cleared_or_added_by_hand_stays_so(file):
    file.file.write_text(file.file.read_text().replace("a.png,cat,,1\n", "").replace("007", "") + "e.png,CAT\n")
    assert names(file) == names(LabelFile(file.file)) == {"=c.png": "=dog", "e.png": "cat"}


def test_a_kill_between_the_file_and_the_journal_loses_nothing(file):
    journal = file.file.with_name(".labels.csv.cache") / "journal.jsonl"
    journal.write_bytes(journal.read_bytes()[:-9])
    (again := LabelFile(file.file)).refresh()
    assert again.labels == file.labels


def test_a_file_of_the_users_is_left_alone(tmp_path):
    for content in ("path,label\na.png,cat\n", "my notes"):
        (tmp_path / "mine.csv").write_text(content)
        with pytest.raises(FewdistillError, match="leaves it alone"):
            LabelFile(tmp_path / "mine.csv").refresh()
        assert (tmp_path / "mine.csv").read_text() == content


@pytest.mark.parametrize("is_added", [False, True])
def test_accepted_guesses_are_never_held_out_and_removed_pictures_are_not_used(tmp_path, is_added):
    pile = sorted(class_folders(tmp_path / "pile", first=20).glob("*/*"))
    labels = {str(path): Label(path.parent.name, at % 10 > 1) for at, path in enumerate(pile[:-1])}
    LabelFile(file := tmp_path / "labels.csv").write(labels | {str(pile[0]): Label("(remove)")})
    settings = {"unlabelled": str(tmp_path / "pile"), "test_share": 0.5, "image_size": 8}
    if is_added:
        data = FolderDataModule(str(class_folders(tmp_path / "data")), labels=[str(file)], **settings)
    else:
        data = ManifestDataModule(str(file), **settings)
    data.load()
    assert data.class_names == ["blue", "green", "red"]
    assert [image.entry.image for image in data.unlabelled.images] == [pile[-1]]
    assert data.splits["test"].can_score.all() and len(data.splits["test"])
    assert (~data.splits["train"].can_score).sum() == 23
