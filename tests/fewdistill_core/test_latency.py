import time

from fewdistill_core.deploy.latency import milliseconds_of


def test_time_that_the_thread_spends_waiting_is_not_counted(monkeypatch):
    monkeypatch.setattr("fewdistill_core.deploy.latency._SECONDS", 0.004)

    def work():
        started = time.thread_time()
        while time.thread_time() - started < 0.002:
            pass
        time.sleep(0.03)

    assert 2 <= milliseconds_of(work) < 15
