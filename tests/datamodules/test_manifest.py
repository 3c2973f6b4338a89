import shutil

import pytest

from datamodules import FolderDataModule, ManifestDataModule
from datamodules.manifest import MAX_MANIFEST_BYTES
from datamodules.tasks import task_labels
from fewdistill_core.errors import FewdistillError
from support.pictures import COLOURS

ROWS = [f"{label}/{label}{number}.png,{label}" for label in COLOURS for number in range(10)]
CLEAN = "\n".join(["path,label", *ROWS]) + "\n"
SPELLINGS = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "Excel's sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "empty rows": CLEAN.replace("\n", "\n,\n\n"),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "unused column": CLEAN.replace("\n", ",note\n"),
    "title": "Photos, by colour\n\n" + CLEAN,
    "letter case": CLEAN.replace("path,label", "File Name,LABEL").replace(".png", ".PNG"),
    "backslashes": CLEAN.replace("/", "\\"),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": "\n".join('"' + line.replace(",", '","') + '"' for line in CLEAN.splitlines()),
    "other order": "\n".join(["path,label", *reversed(ROWS)]),
}


@pytest.fixture
def load(colours, tmp_path):
    file = shutil.copytree(colours, tmp_path / "data") / "list.csv"

    def loaded(text, encoding="utf-8"):
        file.write_bytes(text.encode(encoding))
        (data := ManifestDataModule(str(file), image_size=16)).load()
        return data

    return loaded


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_manifest_as_saved_gives_the_folders_result(load, colours, spelling):
    (folder := FolderDataModule(str(colours), image_size=16)).load()
    assert load(SPELLINGS[spelling]).fingerprint == folder.fingerprint


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n".join(ROWS), "no header"),
        ("path,label\n", "lists no images"),
        ("path,label,label\n", "two columns called label"),
        (CLEAN + "red/red0.png,\n", "line 32: no label"),
        (CLEAN + "a, b.png,red\n", "line 32, has more cells"),
        (CLEAN + "red/gone.png,red\n", "gone.png: no such file"),
        ('path,label\n"' + "\n".join(ROWS), "unclosed quote"),
        ("path,label,split\nred/red0.png,red,holdout\n", "line 2: the split 'holdout'"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_cause(load, text, message):
    with pytest.raises(FewdistillError, match=message):
        load(text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_are_refused_with_the_remedy(load, encoding):
    with pytest.raises(FewdistillError, match="CSV UTF-8"):
        load(CLEAN.replace(",red", ",rosé"), encoding)


def test_an_oversized_manifest_is_refused_unread(tmp_path):
    with (tmp_path / "big.csv").open("wb") as stream:
        stream.truncate(MAX_MANIFEST_BYTES + 1)
    with pytest.raises(FewdistillError, match="limit of 200 MB"):
        ManifestDataModule(str(tmp_path / "big.csv")).load()


def test_columns_and_class_subsets_become_tasks(load):
    rows = ["red/red0.png,red,warm,train", "blue/blue0.png,blue,cool,", "green/green0.png,green,,Train"]
    data = load("\n".join(["path,label,Hue Family,split", *rows, "red/red1.png,red,warm,test"]))
    labels, classes = task_labels(data.splits["train"], data.class_names, ["hue family", ["red", "green"]])
    assert (labels.tolist(), classes) == ([[0, 0, -1], [1, -1, 0], [2, 1, 1]], [2, 2])
    assert len(data.splits["test"]) == 1
