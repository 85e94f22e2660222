"""A standard error that says that it is a terminal, and keeps what it is shown."""

import io
import sys


class Terminal(io.StringIO):
    def isatty(self):
        return True


def use_terminal(monkeypatch):
    terminal = Terminal()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setattr(sys, "stderr", terminal)
    return terminal
