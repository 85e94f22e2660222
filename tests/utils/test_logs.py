import logging
from contextlib import contextmanager

import pytest

from megatron_ptune import train
from megatron_ptune.utils.progress_bar import ProgressBar
from tests.support.runs import make_config, make_plan
from tests.support.terminal import use_terminal

NOTICE = "model.hysteresis has no effect unless trainer.precision is 16."


@pytest.fixture
def config(tiny, tmp_path):
    return make_config(tmp_path, tiny("gpt2"), {"model.hysteresis": 2})


@pytest.fixture
def logger():
    logger = logging.getLogger("megatron_ptune")
    level = logger.level
    yield logger
    logger.setLevel(level)


@contextmanager
def unconfigured_logging():
    """Without pytest's handlers, beside which `basicConfig` would do nothing."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])
        yield


def test_every_message_of_a_run_is_a_record_and_is_shown_once(config, caplog, capsys):
    capsys.readouterr()
    caplog.clear()
    train(config)
    ours = [record for record in caplog.records if record.name.startswith("megatron_ptune.")]
    notice, *progress = ours
    assert (notice.levelname, notice.getMessage()) == ("WARNING", NOTICE)
    assert {record.levelname for record in progress} == {"INFO"}
    lines = [f"notice: {NOTICE}", *(record.getMessage() for record in progress)]
    assert capsys.readouterr() == ("", "\n".join([*lines, ""]))


def test_a_message_is_shown_once_with_no_configuration(config, capsys):
    capsys.readouterr()
    with unconfigured_logging():
        make_plan(config)
    assert capsys.readouterr().err == f"notice: {NOTICE}\n"


def test_a_message_is_shown_once_in_the_programs_format(config, capsys):
    capsys.readouterr()
    with unconfigured_logging():
        logging.basicConfig(format="%(levelname)s %(message)s")
        make_plan(config)
    assert capsys.readouterr().err == f"WARNING {NOTICE}\n"


def test_a_log_file_does_not_silence_the_console(logger, tmp_path, capsys):
    with unconfigured_logging():
        logging.basicConfig(filename=tmp_path / "log", format="%(message)s")
        logger.info("a message")
        logging.root.handlers[0].close()
    assert capsys.readouterr().err == (tmp_path / "log").read_text() == "a message\n"


def test_the_level_quiets_progress_and_then_notices(config, logger, monkeypatch):
    terminal = use_terminal(monkeypatch)
    logger.setLevel(logging.WARNING)
    train(config)
    assert terminal.getvalue() == f"notice: {NOTICE}\n"
    logger.setLevel(logging.ERROR)
    make_plan(config)
    assert terminal.getvalue() == f"notice: {NOTICE}\n"


def test_only_the_first_rank_speaks(logger, capsys, monkeypatch):
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        logger.info(f"from rank {rank}")
    assert capsys.readouterr().err == "from rank 0\n"


def test_a_message_is_shown_once_under_a_progress_bar(logger, monkeypatch):
    terminal = use_terminal(monkeypatch)
    with unconfigured_logging():
        logging.basicConfig()
        with ProgressBar("step", 3):
            logger.info("a message")
    assert terminal.getvalue().count("a message") == 1


def test_the_programs_handler_gets_printable_records_of_the_first_rank(capsys, monkeypatch):
    logger = logging.getLogger("megatron_ptune.data.loading")
    with unconfigured_logging():
        logging.basicConfig(format="%(message)s")
        for rank in "01":
            monkeypatch.setenv("RANK", rank)
            logger.warning("\x1b[2J%s", rank)
    assert capsys.readouterr().err == "\\x1b[2J0\n"
