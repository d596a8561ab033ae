"""Log records on the console and in a log file."""

import logging

import pytest

from rlmech.utils.logging import create_progress_bar, get_logger, log_to_file, set_log_level

logger = get_logger(__name__)


@pytest.fixture(autouse=True)
def default_log_level():
    yield
    set_log_level(logging.INFO)


def test_log_record_is_printed_as_plain_text_without_secrets(capsys):
    logger.warning("[bold]%s[/bold] :smile: \x1b[2J", "http://me:DUMMY_PASSWORD@127.0.0.1")
    assert capsys.readouterr() == ("", "[bold]http://<hidden>@127.0.0.1[/bold] :smile: \\x1b[2J\n")


@pytest.mark.parametrize(
    ("level", "expected_messages"),
    [(logging.DEBUG, "debug info warning"), (logging.INFO, "info warning"), (logging.WARNING, "warning")],
)
def test_set_log_level_filters_records_and_progress_bars(capsys, level, expected_messages):
    set_log_level(level)
    logger.debug("debug")
    logger.info("info")
    logger.warning("warning")
    assert capsys.readouterr().err.split() == expected_messages.split()
    assert create_progress_bar().disable == (level == logging.WARNING)


def test_log_to_file_appends_info_records_when_the_console_is_quiet(tmp_path):
    path = tmp_path / "run.log"
    set_log_level(logging.WARNING)
    for message in ("first", "second"):
        with log_to_file(path):
            logger.info(message)
        logger.info("outside")
    assert [line.split()[-1] for line in path.read_text().splitlines()] == ["first", "second"]


def test_log_to_file_records_a_traceback_without_secrets(tmp_path, capsys):
    path = tmp_path / "run.log"
    with pytest.raises(RuntimeError), log_to_file(path):
        raise RuntimeError("http://me:DUMMY_PASSWORD@127.0.0.1")
    assert "RuntimeError: http://<hidden>@127.0.0.1" in path.read_text()
    assert "DUMMY_PASSWORD" not in path.read_text()
    assert capsys.readouterr().err == ""


def test_log_to_file_writes_nothing_on_other_ranks(tmp_path, monkeypatch):
    monkeypatch.setattr("rlmech.utils.logging.IS_MAIN_RANK", False)
    with log_to_file(tmp_path / "run.log"):
        logger.info("message")
    assert list(tmp_path.iterdir()) == []
