import signal

import pytest
from making import python

from forebay._system.held_signals import held_signals


def test_each_signal_is_handled_once_the_outermost_block_ends():
    events = []
    before = signal.signal(signal.SIGUSR1, handler := lambda *_: events.append("handled"))

    def interrupted():
        with held_signals:
            with held_signals:
                signal.raise_signal(signal.SIGUSR1)
                signal.raise_signal(signal.SIGINT)
            events.append("ended")

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert signal.signal(signal.SIGUSR1, before) is handler
    assert events == ["ended", "handled"]


def test_a_handler_in_c_is_kept():
    code = """
        import faulthandler, signal, sys
        from forebay._system.held_signals import held_signals
        signal.signal(signal.SIGUSR1, lambda *_: print("in Python"))
        faulthandler.register(signal.SIGUSR1, sys.stdout, chain=True)
        with held_signals:
            pass
        signal.raise_signal(signal.SIGUSR1)
    """
    assert "most recent call first" in python(code).partition("in Python")[0]
