import errno
import os
import pickle
from importlib.metadata import version

import pytest

from skinray import cli, storage
from skinray.errors import InputError, wrap_worker_error

TRAIN_ARGUMENTS = ["train", "no-such-recipe", "--data", "dataset", "--out", "run"]


@pytest.fixture
def run_main(capsys):
    """A function from arguments to the exit status, stdout and stderr of `cli.main`."""

    def run(*arguments):
        with pytest.raises(SystemExit) as raised:
            cli.main([str(argument) for argument in arguments])
        return raised.value.code, *capsys.readouterr()

    yield run
    cli.configure_logging(verbose=False)


def fail_in_worker(error):
    """Raise `error` as the driver sees it after a worker raised it."""

    def innermost_worker_function():
        raise error

    try:
        innermost_worker_function()
    except Exception as caught:
        wrapped = wrap_worker_error("a worker failed", caught)
    raise pickle.loads(pickle.dumps(wrapped))


def test_version_option_prints_the_version(run_main):
    assert run_main("--version") == (0, f"skinray {version('skinray')}\n", "")


@pytest.mark.parametrize("command", [command.callback.__name__ for command in cli.app.registered_commands])
def test_verbose_option_exists_on_every_command(run_main, command):
    _, stdout, _ = run_main(command, "--help")
    assert "verbose" in stdout


def test_verbose_option_adds_the_traceback(run_main):
    status, _, stderr = run_main(*TRAIN_ARGUMENTS)
    assert status == 2
    assert len(stderr.splitlines()) == 1
    status, _, stderr = run_main(*TRAIN_ARGUMENTS, "--verbose")
    assert status == 2
    assert "Traceback" in stderr


@pytest.mark.parametrize("error_number", [errno.ENOSPC, errno.EDQUOT])
def test_main_reports_a_full_disk_in_one_message(run_main, monkeypatch, tmp_path, error_number):
    def fail_fsync(descriptor):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(os, "fsync", fail_fsync)
    bundle = storage.join(storage.get_parent(storage.get_parent(__file__)), "stored/version-1/mica")
    status, _, stderr = run_main("report", bundle, "--out", tmp_path / "page.html")
    assert status == 1
    (message,) = stderr.splitlines()
    assert "the disk is full" in message
    assert str(tmp_path / "page.html") in message
    assert os.listdir(tmp_path) == []


def test_main_logs_the_whole_traceback_of_a_worker(run_main, monkeypatch):
    monkeypatch.setattr(storage, "read_bytes", lambda *_: fail_in_worker(KeyError("weights")))
    status, _, stderr = run_main(*TRAIN_ARGUMENTS)
    assert status == 1
    assert "in innermost_worker_function" in stderr
    assert stderr.splitlines()[-1] == "skinray: a worker failed with KeyError: 'weights'"


@pytest.mark.parametrize(
    ("error", "expected_status", "expected_text"),
    [
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), 1, "the disk is full"),
        (InputError("cannot reach http://me:hunter2@host"), 2, "cannot reach http://me:***@host"),
    ],
)
def test_main_reports_an_expected_worker_error_in_one_message(
    run_main, monkeypatch, error, expected_status, expected_text
):
    monkeypatch.setattr(storage, "read_bytes", lambda *_: fail_in_worker(error))
    status, _, stderr = run_main(*TRAIN_ARGUMENTS)
    assert status == expected_status
    (message,) = stderr.splitlines()
    assert expected_text in message
