import pytest

from fewdistill.runs.folder import Run
from fewdistill.settings.overrides import parse_flags
from fewdistill.training.estimate import Stopwatch, estimate, in_words
from fewdistill.training.pipeline import check
from support.commands import TINY


@pytest.fixture
def seconds(monkeypatch):
    """Of a run on a machine where every pass takes a second."""
    monkeypatch.setattr(Stopwatch, "_time", lambda *_: 1.0)

    def of(out, *flags):
        run = Run.resolve(out, parse_flags([str(flag) for flag in flags]))
        return estimate(run, *check(run), baseline=False)

    return of


def test_the_estimate_counts_each_teacher_and_spares_recorded_views(seconds, colours, tmp_path):
    two = seconds(tmp_path, "--data", colours, *TINY)
    four = seconds(tmp_path, "--data", colours, *TINY, "--teachers", 4)
    assert four["teachers"] == pytest.approx(2 * two["teachers"]) and (two["merger"], four["merger"]) == (6, 12)
    assert four["student"] - two["student"] == pytest.approx(2 * 12)
    recorded = seconds(tmp_path, "--data", colours, *TINY, "--meta_distiller.views", 1)
    assert two["student"] - recorded["student"] == pytest.approx(2 * (12 - 3))


def test_finished_stages_cost_nothing(seconds, finished, tmp_path):
    assert list(seconds(tmp_path, "--reuse", finished)) == ["student"]


def test_the_unit_suits_the_length():
    assert in_words({"teachers": 90, "student": 510}).endswith("10 minutes: teachers 1.5, student 8.5.")
    assert "5 hours" in in_words({"student": 18_000})
