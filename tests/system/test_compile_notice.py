import threading

import pytest

from forebay._system import compile_notice


@pytest.fixture
def written(monkeypatch):
    """An event that is set when anything is shown."""
    event = threading.Event()
    monkeypatch.setattr(compile_notice, "_write", lambda _: event.set())
    monkeypatch.setattr(compile_notice, "_has_told", False)
    monkeypatch.setattr(compile_notice, "_seconds", 0.0)
    return event


def test_the_notice_appears_while_the_first_kernel_is_still_compiled(written, monkeypatch):
    monkeypatch.setattr(compile_notice, "QUIET_SECONDS", 0.01)
    with compile_notice.showing("slow"):
        assert written.wait(60)


def test_a_quick_kernel_shows_nothing_and_leaves_no_thread(written):
    before = set(threading.enumerate())
    with compile_notice.showing("quick"):
        pass
    assert not written.is_set()
    assert set(threading.enumerate()) <= before
