import pytest

from fewdistill.settings.flags import parse_flags
from fewdistill.settings.overrides import MAX_CONFIG_BYTES
from fewdistill.settings.resolve import resolve
from fewdistill_core.errors import FewdistillError

CLEAN = "teachers: 2\nmeta_distiller:\n  lr: 0.0001\n  hypergradient: 'off'\n"
SPELLINGS = {
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "exponent": CLEAN.replace("0.0001", "1e-4"),
    "bare off": CLEAN.replace("'", ""),
    "letter case": CLEAN.upper(),
    "title and empty lines": "# My run\n---\n\n" + CLEAN.replace("\n", "  \n\n"),
    "dotted": "teachers: 2\nmeta_distiller.lr: 1E-4\nmeta_distiller.hypergradient: off",
    "JSON": '{"teachers": 2, "meta_distiller": {"lr": 1e-04, "hypergradient": "off"}}',
    "empty section": CLEAN + "teacher:\n",
}


@pytest.fixture
def settings(tmp_path):
    def resolved(text, *flags, encoding="utf-8"):
        (tmp_path / "mine.yaml").write_bytes(text.encode(encoding))
        return resolve(tmp_path / "run", parse_flags(["--config", str(tmp_path / "mine.yaml"), *flags]))[0]

    return resolved


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_config_as_saved_gives_the_clean_result(settings, spelling):
    found = settings(SPELLINGS[spelling])
    assert found == settings(CLEAN)
    assert found["meta_distiller"]["lr"] == 1e-4


def test_flags_beat_files_which_beat_the_recipe(settings):
    found = settings(CLEAN, "--teachers=4", "--per-class", "7", "--teacher.epochs", "3", "--skip_unreadable")
    assert (found["teachers"], found["data"]["per_class"], found["data"]["skip_unreadable"]) == (4, 7, True)
    assert (found["teacher"]["epochs"], found["teacher"]["steps"], found["teacher"]["lr"]) == (3, None, 0.005)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("  lr", "\tlr"), "line 3.*spaces, not tabs"),
        (CLEAN + "teachers: 3\n", "line 5.*'teachers' is repeated"),
        (CLEAN.replace("0.0001", "0,0001"), "meta_distiller.lr is '0,0001'"),
        (CLEAN.replace("0.0001", ""), "meta_distiller.lr needs a value"),
        ("teachers:2", "a space after each colon"),
        ("#" * (MAX_CONFIG_BYTES + 1), "limit of 100 kB"),
        ("[" * 5000, "nested too deeply"),
        (
            "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "20,000 values",
        ),
    ],
    ids=range(8),
)
def test_a_bad_config_is_refused_with_its_cause(settings, text, message):
    with pytest.raises(FewdistillError, match=message):
        settings(text)


def test_another_encoding_is_refused_with_the_remedy(settings):
    with pytest.raises(FewdistillError, match="Save it as UTF-8"):
        settings("# café\n" + CLEAN, encoding="cp1252")
