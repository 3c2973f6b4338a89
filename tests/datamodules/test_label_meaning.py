"""A label file is read as it was meant, or the run stops with the flag for each possible meaning."""

import json
import re
import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from datamodules.detect import datamodule_for
from datamodules.manifests.reading import Ambiguous
from fewdistill.settings.flags import parse_flags
from fewdistill_core.errors import FewdistillError
from fewdistill_core.label_sets import present_in
from support import label_files
from support.label_files import WRITERS, coco, cvat, in_cells, in_columns, sheet, studio
from support.pictures import save, scene

FILES = [f"{number}.png" for number in range(1, 13)]
ONE = {file: [("cat", "dog")[number % 2]] for number, file in enumerate(FILES)}
SETS = [["sea"], ["sea", "sun"], ["sun"], ["tree"], ["sun", "tree"], []]
SEVERAL = {file: SETS[number % 6] for number, file in enumerate(FILES)}
NAMES = ["sea", "red fox", "Crème", "target", "person", "desert, sandy", "a/b", "it's", "7", "x_y"]


@pytest.fixture(scope="module")
def shared_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("labelled")
    for number, file in enumerate(FILES):
        save(scene(number), root / "images" / file)
    return root


@pytest.fixture
def root(tmp_path):
    for number, file in enumerate(FILES):
        save(scene(number), tmp_path / "images" / file)
    return tmp_path


def written(root, text, name="labels.csv"):
    (root / name).write_text(text, "utf-8")
    return root / name


def data_of(source, flags=""):
    """With the task that its labels imply, as in a run."""
    given = parse_flags(shlex.split(flags)).get("data", {})
    given |= datamodule_for(str(source))(str(source), **given).implied_task()
    return datamodule_for(str(source))(str(source), image_size=8, test_share=0, **given)


def read(source, flags=""):
    data = data_of(source, flags)
    names = present_in if data.multi_label else lambda label: [label]
    return {entry.image.name: names(entry.label) if entry.label else None for entry in data.listed()}


def offered(source, flags=""):
    """The flags that its refusal names."""
    with pytest.raises(Ambiguous) as stop:
        read(source, flags)
    return [line.split("  ")[1] for line in str(stop.value).partition("Say what")[2].splitlines()[1:]]


def readings(source, flags, questions=3):
    """What it is read as, under every answer to every question."""
    try:
        yield read(source, flags)
    except Ambiguous:
        for flag in offered(source, flags) if questions else ():
            yield from readings(source, f"{flags} {flag}", questions - 1)
    except FewdistillError:
        return


@st.composite
def labelled_sets(draw, several):
    """Each label stands alone once, or no reader could tell where one ends."""
    names = draw(st.lists(st.sampled_from(NAMES), min_size=2, max_size=4, unique=True))
    labels = st.lists(
        st.sampled_from(names), min_size=0 if several else 1, max_size=3 if several else 1, unique=True
    )
    further = draw(st.lists(labels, min_size=len(FILES) - len(names), max_size=len(FILES) - len(names)))
    return dict(zip(FILES, map(sorted, [*([name] for name in names), *further]), strict=True))


@pytest.mark.parametrize("several", [False, True])
@pytest.mark.parametrize("form", WRITERS)
@settings(max_examples=12)
@given(data=st.data())
def test_a_random_set_is_read_back_exactly_or_refused(shared_root, form, several, data):
    labels = data.draw(labelled_sets(several))
    file = written(shared_root, WRITERS[form](labels), form)
    try:
        found = read(file, "--multi_label true" if several else "")
    except FewdistillError:
        return
    assert found == labels


@pytest.mark.parametrize("labels", [ONE, SEVERAL])
@pytest.mark.parametrize("form", WRITERS)
def test_the_flags_that_a_refusal_names_lead_to_the_right_reading(shared_root, form, labels):
    file = written(shared_root, WRITERS[form](labels), form)
    assert labels in readings(file, "")


def test_images_without_an_annotation_stop_the_run_until_they_are_named(root):
    written(root, coco({file: ["crack"] * (own == ["cat"]) for file, own in ONE.items()}), "result.json")
    assert "--data.unannotated good --good good" in offered(root)
    assert read(root, "--data.unannotated good")["2.png"] == ["good"]
    assert "--good crack" in offered(root, "--data.unannotated '(unlabelled)'")


@pytest.mark.parametrize("beside", ["images/1.txt", "labels.xml", "stray.png"])
def test_inspection_starts_by_itself_only_where_nothing_was_left_unread(root, beside):
    written(root, "About these pictures.", "readme.txt")
    assert data_of(root).good == "images"
    written(root, "<a>0 0.5 0.5</a>", beside)
    assert "--good images" in offered(root)


def test_a_label_file_that_contradicts_the_folders_stops_the_run(tmp_path):
    for number, file in enumerate(FILES):
        save(scene(number), tmp_path / f"camera{number // 6}" / file)
    file = written(tmp_path, coco(ONE), "annotations.json")
    assert offered(tmp_path) == [f"--data {file}", "--data.label_column folder"]
    assert read(tmp_path, "--data.label_column folder")["1.png"] == ["camera0"]


def test_a_class_in_an_attribute_is_offered(root):
    text = re.sub(
        r'<tag label="(\w+)"/>', r'<tag label="pet"><attribute name="kind">\1</attribute></tag>', cvat(ONE)
    )
    file = written(root, text, "annotations.xml")
    assert read(file, offered(file)[0]) == ONE


@pytest.mark.parametrize("subset", ["holdout", "Test 2"])
def test_a_subset_of_another_name_is_never_trained_on_unasked(root, subset):
    file = written(root, cvat(ONE, subset=lambda file: subset if file < "2" else "Train"), "annotations.xml")
    held_out = [entry.name for entry in data_of(file, offered(file)[2]).listed() if entry.split == "test"]
    assert held_out == ["1.png", "10.png", "11.png", "12.png"]


@pytest.mark.parametrize(
    ("heading", "cells", "is_harmless"),
    [
        ("status", ["ok", "ok", "rejected"], False),
        ("exclude", ["x", *[""] * 11], False),
        ("confidence", ["0.9", "0.2", "0.55"], False),
        ("confidence", ["1"], True),
        ("animal", ["Felis", "Canis"], True),
        ("serial", range(12), True),
        ("Patient Age", [40, 41, 62], True),
        ("weight", ["1.5", "2.25", "3.5"], True),
    ],
)
def test_a_further_column_is_harmless_or_stops_the_run(root, heading, cells, is_harmless):
    rows = ([file, *own, cells[n % len(cells)]] for n, (file, own) in enumerate(ONE.items()))
    file = written(root, sheet([["path", "label", heading], *rows]))
    (data := data_of(file, "" if is_harmless else offered(file)[-1])).load()
    assert f"path: the image\n  label: the class\n  {heading}: not used" in data.notes[0]
    assert data.notes[-1] == "Training images by label: cat 6, dog 6."


def test_whole_file_names_beat_ids_and_two_columns_of_images_stop_the_run(root):
    rows = [[*ONE[file], task, f"/data/local-files/?d={file}"] for task, file in enumerate(reversed(FILES), 1)]
    assert read(written(root, sheet([["choice", "id", "image_url"], *rows]))) == ONE
    file = written(root, sheet([["kind", "before", "after"], *([a, f"{n}.png", url] for a, n, url in rows)]))
    assert read(file, f"{offered(file)[1]} --data.label_column kind") == ONE


def test_the_urls_of_an_absent_folder_find_no_namesakes(tmp_path):
    save(scene(0), tmp_path / "monday" / "1.png")
    rows = [[f"/data/local-files/?d=work/{day}/1.png", day] for day in ("monday", "tuesday")]
    entries = data_of(written(tmp_path, sheet([["image", "choice"], *rows]))).listed()
    assert [entry.image.is_file() for entry in entries] == [True, False]
    (tmp_path / "monday").rename(tmp_path / "images")
    with pytest.raises(FewdistillError, match="named as in its URL"):
        read(tmp_path / "labels.csv")


def test_ones_and_zeros_within_a_cell_are_labels_by_place(root):
    lines = (
        f"{f}\t{','.join(str(int(n in own)) for n in ('sea', 'sun', 'tree'))}" for f, own in SEVERAL.items()
    )
    assert read(written(root, "\n".join(lines), "list.txt"))["5.png"] == ["label_2", "label_3"]


def test_mostly_blank_cells_stop_the_run_and_minus_one_is_then_unsure(root):
    text = in_columns("1.0", "")(SEVERAL).replace("\n1.png,1.0,,", "\n1.png,1.0,0.0,-1.0")
    absent, unknown = offered(file := written(root, text))
    assert [entry.label for entry in data_of(file, absent).listed()[:3]] == ["sea;?tree", "sea;sun", "sun"]
    assert len(offered(file, unknown)) == 2


def test_a_label_called_target_is_one_among_many_and_a_class_beside_few(root):
    labels = {file: [*own, "target"] if "tree" in own else own or ["zebra"] for file, own in SEVERAL.items()}
    assert read(written(root, in_columns(1, 0)(labels))) == {file: sorted(own) for file, own in labels.items()}
    rows = ([file, number % 2, int(number < 5)] for number, file in enumerate(FILES))
    assert "--multi_label true" in offered(written(root, sheet([["path", "target", "smoker"], *rows])))


def test_no_finding_is_no_label(root):
    text = in_cells(lambda own: "|".join(own) or "No Finding")(SEVERAL)
    assert (
        read(written(root, text.replace("filename,label", "Image Index,Finding Labels")), "--multi_label")
        == SEVERAL
    )


def test_the_majority_of_annotators_counts(root):
    file = written(root, studio(SEVERAL, lambda own: [own, [*own, "cloud"], own]), "export.json")
    assert read(file, "--multi_label") == SEVERAL
    assert read(written(root, studio(ONE, lambda own: [["bird"], own, own]), "export.json")) == ONE
    tied = studio(ONE, lambda own: [["bird"], own] if own == ["cat"] else [own])
    assert read(written(root, tied, "export.json"), "--good dog")["1.png"] is None


def test_a_null_result_is_no_annotation_and_a_submission_without_a_choice_has_no_label(root):
    tasks = json.loads(studio({file: own[:1] for file, own in SEVERAL.items()}))
    tasks[0]["annotations"][0]["result"] = None
    found = read(written(root, json.dumps(tasks), "export.json"), "--multi_label")
    assert (found["1.png"], found["6.png"]) == (None, [])


def test_ticks_in_a_label_file_add_to_the_earlier_labels(root):
    ticks = written(root, "path,sea,sun\nimages/1.png,,1\nimages/3.png,1,\n", "ticks.csv")
    (data := data_of(written(root, in_columns(1, 0)(SEVERAL)), f"--labels {ticks}")).load()
    labels = {image.entry.name: image.entry.written for image in data.splits["train"].images}
    assert labels["1.png"] == labels["3.png"] == "sea;sun"


def test_a_run_of_format_version_3_is_stopped_by_no_question(root):
    file = written(
        root,
        label_files.joined_by(" ")(SEVERAL).replace("label", "label,weather").replace("sea\n", "sea,wet\n"),
    )
    assert read(file, "--multi_label --data.rules_version 3") == SEVERAL


def test_masks_in_a_folder_of_their_own_are_no_class(tmp_path):
    for number in range(4):
        save(scene(number), tmp_path / ("normal_dir", "abnormal_dir")[number % 2] / f"image{number}.png")
        ImageDraw.Draw(mask := Image.new("L", (48, 48))).ellipse([number, 9, 30, 40], 255)
        save(mask, tmp_path / "mask_dir" / f"mask{number}.png")
    (data := data_of(tmp_path)).load()
    assert data.class_names == ["abnormal_dir", "normal_dir"]


def test_a_site_is_not_taken_for_a_label_that_is_missing(root):
    rows = [f"images/{file},cam{number % 2},train" for number, file in enumerate(FILES)]
    with pytest.raises(FewdistillError, match=r"--data\.label_column"):
        data_of(written(root, "\n".join(["path,camera,split", *rows])))


def test_the_labelling_pages_columns_are_said_to_be_used(root):
    rows = ([file, *own, "", "at random"] for file, own in ONE.items())
    (data := data_of(written(root, sheet([["path", "label", "accepted_guess", "offered"], *rows])), "")).load()
    assert "accepted_guess, offered: whether it may score the model" in data.notes[0]
