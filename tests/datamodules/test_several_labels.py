"""Every way of giving an image several labels reads as the same targets."""

import json

import pytest

from datamodules.detect import datamodule_for
from datamodules.manifests.labels import SeveralLabelsFound
from support.pictures import save, scene

NAMES = ["hole", "rust", "stain"]
TAGS = [*NAMES, "(none)"]
SETS = [["hole"], ["hole", "rust"], ["rust"], ["rust", "stain"], ["stain"], ["hole", "rust", "stain"], []] * 2
FILES = {f"{number}.png": labels for number, labels in enumerate(SETS)}


def table(header, cells):
    return header + "".join(
        f"\nimages/{name},{cell}" for name, labels in FILES.items() for cell in cells(labels)
    )


def choices(labels):
    return [{"from_name": "flaw", "to_name": "image", "type": "choices", "value": {"choices": labels}}] * bool(
        labels
    )


COCO = {
    "images": [{"id": name, "file_name": name} for name in FILES],
    "categories": [{"id": at, "name": name} for at, name in enumerate(TAGS)],
    "annotations": [
        {"image_id": name, "category_id": TAGS.index(label)}
        for name in FILES
        for label in FILES[name] * 2 or ["(none)"]
    ],
}
CVAT = "".join(
    f'<image name="{name}">' + "".join(f'<tag label="{label}"/>' for label in labels or ["(none)"]) + "</image>"
    for name, labels in FILES.items()
)
FORMS = {
    "columns.csv": table(
        "path,hole,rust,stain", lambda labels: [",".join(str(int(n in labels)) for n in NAMES)]
    ),
    "joined.csv": table("path,label", lambda labels: ["; ".join(labels) or "(none)"]),
    "commas.csv": table("path,tags", lambda labels: [f'"{",".join(reversed(labels)) or "(none)"}"']),
    "spaces.csv": table("path,label", lambda labels: [" ".join(labels) or "(none)"]),
    "lists.csv": table("path,label", lambda labels: [f'"{labels}"']),
    "repeated.csv": table("path,label", lambda labels: labels or ["(none)"]),
    "studio.json": json.dumps(
        [
            {"data": {"image": f"images/{name}"}, "annotations": [{"result": choices(FILES[name])}]}
            for name in FILES
        ]
    ),
    "coco.json": json.dumps(COCO),
    "cvat.xml": f"<annotations>{CVAT}</annotations>",
}


def loaded(source, **settings):
    data = datamodule_for(str(source))(str(source), image_size=16, test_share=0, **settings)
    data.setup("fit")
    return data


def labels_of(data):
    train = data.splits["train"]
    return {
        image.entry.name.rpartition("/")[2]: [
            name for name, cell in zip(data.outputs, row, strict=True) if cell == 1
        ]
        for image, row in zip(train.images, train.targets, strict=True)
    }


@pytest.fixture
def root(tmp_path):
    for number, name in enumerate(FILES):
        save(scene(number), tmp_path / "images" / name)
    return tmp_path


@pytest.mark.parametrize("name", FORMS)
def test_a_file_gives_its_labels_and_without_the_flag_names_it(root, name):
    (root / name).write_text(FORMS[name])
    assert labels_of(loaded(root / name, multi_label=True)) == FILES
    try:
        said = " ".join(loaded(root / name).notes)
    except Exception as error:
        said = str(error)
        assert isinstance(error, SeveralLabelsFound) == (name == "columns.csv")
    assert "--multi_label" in said or name == "columns.csv"


def test_a_picture_in_several_folders_has_each_ones_label(tmp_path):
    for number, (name, labels) in enumerate(FILES.items()):
        for label in labels or ["(none)"]:
            save(scene(number), tmp_path / label / name)
    assert labels_of(loaded(tmp_path, multi_label=True)) == FILES
    assert "--multi_label" in " ".join(loaded(tmp_path).notes)


def test_an_empty_cell_is_unknown_and_an_empty_row_is_unlabelled(root):
    text = FORMS["columns.csv"].replace("/0.png,1,0,0", "/0.png,1,,0").replace("/2.png,0,1,0", "/2.png,,,")
    (root / "labels.csv").write_text(text)
    data = loaded(root / "labels.csv", multi_label=True)
    targets = dict(zip(labels_of(data), data.splits["train"].targets.tolist(), strict=True))
    assert (targets["0.png"], targets["6.png"]) == ([1, -1, 0], [0, 0, 0])
    assert [image.entry.name for image in data.unlabelled.images] == ["images/2.png"]
