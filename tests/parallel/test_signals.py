"""A request to stop, at a moment when an ordinary exception would do harm or be lost."""

import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib import import_module

import pytest

from megatron_ptune import RunInterruptedError
from megatron_ptune.parallel.signals import StopNow, handling_stop_signals
from megatron_ptune.training.stopping import StopRequests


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


def test_a_stop_that_is_dropped_is_raised_again():
    def drop_and_wait():
        with suppress(BaseException):  # as an extension does that clears any error
            signal.raise_signal(signal.SIGTERM)
        time.sleep(30)

    requests = StopRequests(None)  # which itself raises only once
    with (
        pytest.raises(RunInterruptedError, match="SIGTERM"),
        handling_stop_signals(requests.receive),
    ):
        drop_and_wait()


def test_a_clean_up_that_fails_does_not_hide_the_stop():
    def stop_and_fail():
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            raise AttributeError("half built")

    with pytest.raises(RunInterruptedError, match="SIGTERM"), handling_stop_signals(stop):
        stop_and_fail()


def test_a_signal_while_the_command_is_imported_gives_status_75():
    script = """
import os, signal, sys
from megatron_ptune.cli import main

def signal_on_import(event, arguments):
    if event == "import" and arguments[0] == "megatron_ptune.cli.arguments":
        os.kill(os.getpid(), signal.SIGTERM)

sys.addaudithook(signal_on_import)
main(["train", "--config", "absent.yaml"])
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr.strip()) == (75, "Stopped by SIGTERM.")


def test_a_signal_in_a_last_import_does_not_outlive_the_block(tmp_path, monkeypatch):
    (tmp_path / "last_module.py").write_text("import signal\nsignal.raise_signal(signal.SIGUSR1)\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RunInterruptedError, match="SIGUSR1"), handling_stop_signals(stop):
        import_module("last_module")
