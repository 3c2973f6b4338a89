import os
import shutil

import pytest

from datamodules import FolderDataModule
from fewdistill_core.errors import FewdistillError
from support.pictures import class_folders, picture, save, scene


@pytest.fixture
def root(tmp_path):
    class_folders(tmp_path / "data", {"red": 3, "blue": 3})
    for number in range(3):
        save(picture("green", number), tmp_path / "pile" / f"é{number}.png")
    return tmp_path


def loaded(root, *contents, data="data", **settings):
    files = [root / f"labels{number}.csv" for number in range(len(contents))]
    for file, content in zip(files, contents, strict=True):
        file.write_bytes(content.encode())
    data = FolderDataModule(
        str(root / data),
        str(root / "pile"),
        image_size=8,
        test_share=0,
        labels=list(map(str, files)),
        **settings,
    )
    data.load()
    return data


def labels_of(data):
    return {image.entry.image.stem: image.entry.label for image in data.splits["train"].images}


@pytest.mark.parametrize(
    "content",
    [
        "path,label\ndata/red/red0.png,blue\npile/é0.png,green\ndata/red/red1.png,(remove)\n",
        "\ufeffPath;Label;guess\r\n{root}/data/red/red0.png;Blue ;x\r\n{root}/pile/é0.png;green;\r\n"
        "{root}/pile/é1.png;;red\r\n{root}/data/red/red2.png;;\r\n{root}/data/red/red1.png;(Remove);\r\n;;\r\n",
        # A spreadsheet that expects semicolons shows one column, and the labels are typed beside it.
        'path,label,guess;\r\ndata/red/red0.png,,x;blue\r\n"pile/é0.png,,red";green\r\npile/é1.png,,red;\r\n'
        "data/red/red1.png,red,;(remove)\r\n",
        "path,label\nred\\red0.png,BLUE\npile\\e\u03010.png,green\nred1.png,(remove)\nred/red0.png,blue\n",
    ],
)
def test_a_file_adds_corrects_and_removes_labels_however_it_was_saved(root, content):
    data = loaded(root, content.format(root=root))
    assert labels_of(data) == {"red2": "red", "é0": "green"} | dict.fromkeys(
        ["red0", "blue0", "blue1", "blue2"], "blue"
    )
    assert len(data.unlabelled) == 2
    assert "adds 1 labels, corrects 1 and removes 1. These classes are new:\n  'green'" in "".join(data.notes)


def test_a_later_file_wins_and_an_image_may_lie_anywhere(root):
    save(scene(1), root / "elsewhere/one.png")
    data = loaded(root, "path,label\nelsewhere/one.png,red\n", "path,label\nelsewhere/one.png,blue\n")
    assert labels_of(data)["one"] == "blue" and len(data.splits["train"]) == 7


def test_classes_that_a_spreadsheet_respelt_or_that_look_like_formulas_are_the_same_classes(root):
    (root / "data/red").rename(root / "data/007")
    (root / "data/blue").rename(root / "data/=blue")
    data = loaded(root, "path,label\npile/é0.png,7\npile/é1.png,'=blue\npile/é2.png,=blue\n")
    assert data.class_names == ["007", "=blue"] and list(labels_of(data).values()).count("=blue") == 5


def test_a_corrected_test_image_stays_a_test_image(root):
    class_folders(root / "split/train", {"red": 3, "blue": 3})
    class_folders(root / "split/test", {"red": 1}, first=50)
    (root / "labels.csv").write_text("path,label\ntest/red/red50.png,blue\n")
    (data := FolderDataModule(str(root / "split"), image_size=8, labels=[str(root / "labels.csv")])).load()
    assert [image.entry.label for image in data.splits["test"].images] == ["blue"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,label\npile/é0.png,red\npile/gone.png,red\n", "line 3: pile/gone.png"),
        ("path,label\npile/é0.png,red\npile/é0.png,blue\n", "two labels"),
        ("path,guess,score\npile/é0.png,red,1\n", "no `label` column"),
    ],
)
def test_what_is_unclear_is_refused(root, content, message):
    with pytest.raises(FewdistillError, match=message):
        loaded(root, content)


def test_a_file_that_was_deleted_after_its_audit_is_only_noted(root):
    data = loaded(
        root, "path,label,problem\ndata/red/gone.png,red,outlier\ndata/red/red0.png,blue,wrong label\n"
    )
    assert labels_of(data)["red0"] == "blue" and "gone.png" in "".join(data.notes)


@pytest.mark.parametrize(
    ("classes", "typed", "meant"),
    [
        (["none", "nan"], ["none", "nan", "#N/A"], ["none", "nan"]),
        (["1.1", "2"], ["1.10", "1.1", "2,0"], ["1.10", "1.1", "2"]),
        (["1.10", "2"], ["1.1", "1,1", "2"], ["1.10", "1.10", "2"]),
        (
            ["1" * 20, "2"],
            ["1" * 19 + "2", "1" * 19 + "3", "1" * 20],
            ["1" * 19 + "2", "1" * 19 + "3", "1" * 20],
        ),
    ],
)
def test_a_name_that_exists_is_that_class_and_two_that_are_spelt_apart_stay_apart(root, classes, typed, meant):
    for old, new in zip(["red", "blue"], classes, strict=True):
        (root / "data" / old).rename(root / "data" / new)
    labels = labels_of(
        loaded(root, "path;label\n" + "".join(f"pile/é{n}.png;{own}\n" for n, own in enumerate(typed)))
    )
    assert [labels[name] for name in sorted(labels) if name.startswith("é")] == meant


def test_a_long_number_that_a_spreadsheet_rounded_is_refused(root):
    with pytest.raises(FewdistillError, match="rounded these labels"):
        loaded(root, "path,label\npile/é0.png,1.11111E+19\n")


def test_added_labels_come_on_top_of_per_class_and_their_class_takes_no_others_place(root):
    class_folders(root / "data", {"green": 3})
    data = loaded(root, "path,label\npile/é1.png,blue\npile/é2.png,amber\n", per_class=1, classes=2)
    assert (
        sorted(labels_of(data).values()) == ["amber", "blue", "blue", "green"]
        and labels_of(data)["é1"] == "blue"
    )


def test_a_row_of_an_audit_that_was_left_alone_changes_nothing_and_that_is_said(root):
    data = loaded(root, "path,label,problem,was\ndata/red/red0.png,blue,wrong label,blue\n")
    assert labels_of(data)["red0"] == "red" and "labels0.csv changes nothing" in "".join(data.notes)


@pytest.mark.parametrize("move", [shutil.copytree, shutil.move])
def test_corrections_follow_their_images_to_another_folder(root, move):
    shutil.copy(root / "data/red/red1.png", root / "data/red/twin.png")
    move(root / "data", root / "copy")
    data = loaded(
        root, f"path,label\n{root}/data/red/red0.png,blue\n{root}/data/red/twin.png,(remove)\n", data="copy"
    )
    assert (
        len(data.splits["train"]) == 6 and "twin" not in labels_of(data) and labels_of(data)["red0"] == "blue"
    )


def test_swapped_folders_are_seen_though_names_sizes_and_times_are_equal(tmp_path):
    for number in range(6):
        os.utime(save(scene(number), tmp_path / "data" / "ab"[number % 2] / f"{number // 2}.bmp"), (0, 0))
    (before := FolderDataModule(str(tmp_path / "data"), image_size=8)).load()
    before.keep(tmp_path / "cache")
    for old, new in ["ac", "ba", "cb"]:
        (tmp_path / "data" / old).rename(tmp_path / "data" / new)
    (after := FolderDataModule(str(tmp_path / "data"), image_size=8)).load([tmp_path / "cache"])
    assert after.fingerprint != before.fingerprint
