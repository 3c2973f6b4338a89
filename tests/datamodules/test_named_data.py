"""CUB-200 and CIFAR-10, downloaded from a server of the test's own."""

import hashlib
import pickle
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from torchvision.datasets import CIFAR10

from datamodules import CIFAR10DataModule, CUB200DataModule, cub200
from datamodules.detect import datamodule_for
from fewdistill_core.errors import FewdistillError
from support.pictures import COLOURS, picture, save


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


@pytest.fixture
def publish(tmp_path, monkeypatch):
    monkeypatch.setenv("FEWDISTILL_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def published(folder):
        with tarfile.open(tmp_path / "archive.tgz", "w:gz") as tar:
            tar.add(folder, folder.name)
        return f"http://127.0.0.1:{server.server_port}/archive.tgz", md5(tmp_path / "archive.tgz")

    yield published
    server.shutdown()


@pytest.fixture
def cub(tmp_path, publish, monkeypatch):
    root, rows = tmp_path / "CUB_200_2011", []
    for class_id, label in enumerate(COLOURS, 1):
        for number in range(3):
            name = f"{class_id:03}.{label}/{number}.jpg"
            save(picture(label, number), root / "images" / name)
            rows.append({"images": name, "image_class_labels": class_id, "train_test_split": int(number > 0)})
    for table in rows[0]:
        (root / f"{table}.txt").write_text("".join(f"{key} {row[table]}\n" for key, row in enumerate(rows, 1)))
    (root / "classes.txt").write_text("".join(f"{key} {key:03}.{c}\n" for key, c in enumerate(COLOURS, 1)))
    for name, value in zip(("URL", "MD5"), publish(root), strict=True):
        monkeypatch.setattr(cub200, name, value)
    return root


@pytest.fixture
def cifar(tmp_path, publish, monkeypatch):
    root = tmp_path / CIFAR10.base_folder
    root.mkdir()
    random = np.random.default_rng(0)
    for name, labels in {"train": [0, 1, 1], "test": [1]}.items():
        batch = {"data": random.integers(0, 255, (len(labels), 3072), np.uint8), "labels": labels}
        (root / name).write_bytes(pickle.dumps(batch))
        monkeypatch.setattr(CIFAR10, f"{name}_list", [[name, md5(root / name)]])
    (root / "batches.meta").write_bytes(pickle.dumps({"label_names": ["airplane", "bird"]}))
    monkeypatch.setitem(CIFAR10.meta, "md5", md5(root / "batches.meta"))
    for name, value in zip(("url", "tgz_md5"), publish(root), strict=True):
        monkeypatch.setattr(CIFAR10, name, value)
    return root


def load(source):
    (data := datamodule_for(str(source))(str(source), image_size=16)).load()
    return data


def test_cub_downloads_once_and_keeps_its_official_split(cub, tmp_path):
    data = load("cub200")
    assert [data.splits[name].labels.tolist() for name in ("train", "test")] == [[0, 0, 1, 1, 2, 2], [0, 1, 2]]
    (tmp_path / "archive.tgz").unlink()
    assert load("cub200").fingerprint == load(cub).fingerprint == data.fingerprint


def test_cifar_downloads_through_torchvision(cifar):
    data = load("cifar10")
    assert isinstance(data, CIFAR10DataModule) and data.class_names == ["airplane", "bird"]
    assert [data.splits[name].labels.tolist() for name in ("train", "test")] == [[0, 1, 1], [1]]
    assert load(cifar).fingerprint == data.fingerprint


@pytest.mark.parametrize(("name", "fixture"), [("cub200", "cub"), ("cifar10", "cifar")])
@pytest.mark.parametrize("fault", ["absent", "wrong checksum"])
def test_a_failed_download_gives_instructions_that_work(request, tmp_path, name, fixture, fault):
    request.getfixturevalue(fixture)
    served = tmp_path / "archive.tgz"
    good = served.read_bytes()
    served.unlink() if fault == "absent" else served.write_bytes(good[:-9])
    with pytest.raises(FewdistillError, match=r"Get it by hand \(MD5") as failure:
        load(name)
    (tmp_path / str(failure.value).split("save it as ")[1].split(" and repeat")[0]).write_bytes(good)
    assert len(load(name).splits["test"])


def test_the_real_cub_has_its_published_split(real_data):
    entries = CUB200DataModule(str(real_data / "CUB_200_2011")).list_images()
    assert [sum(entry.split == split for entry in entries) for split in ("train", "test")] == [5994, 5794]
    assert len({entry.label for entry in entries}) == 200
