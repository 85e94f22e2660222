"""A request to stop, at a moment when an ordinary exception would do harm or be lost."""

import signal
import time
from contextlib import suppress
from importlib import import_module

import pytest

from megatron_ptune import RunInterruptedError
from megatron_ptune.parallel.signals import StopNow, handling_stop_signals


def stop(received):
    raise StopNow(f"Stopped by {received.name}.")


def test_a_signal_waits_for_the_end_of_an_import(tmp_path, monkeypatch):
    source = "import signal\nsignal.raise_signal(signal.SIGTERM)\nIS_WHOLE = True\n"
    (tmp_path / "signalled_module.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)

    def import_and_wait():
        import_module("signalled_module")
        time.sleep(60)

    with pytest.raises(RunInterruptedError, match="SIGTERM"), handling_stop_signals(stop):
        import_and_wait()
    assert import_module("signalled_module").IS_WHOLE


def test_a_library_that_catches_every_error_does_not_lose_it():
    with pytest.raises(RunInterruptedError), handling_stop_signals(stop), suppress(Exception):
        signal.raise_signal(signal.SIGUSR1)
