import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from skinray import storage
from skinray.errors import InputError, SkinrayError
from skinray.storage import lock

RUN = storage.OutputKind("training run", "run.json")
HOLDER_SCRIPT = """
import sys
from skinray import storage

kind = storage.OutputKind("training run", "run.json")
with storage.lock_output_directory(sys.argv[1], kind) as uri:
    storage.initialize_output_directory(uri, kind)
    print("locked", flush=True)
    sys.stdin.read()
"""


@contextmanager
def hold_lock_in_subprocess(uri):
    command = [sys.executable, "-c", HOLDER_SCRIPT, uri]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        assert holder.stdout.readline() == "locked\n"
        yield holder


def acquire_and_release(uri, kind=RUN):
    with storage.lock_output_directory(uri, kind):
        pass


@pytest.fixture
def remote_holders(monkeypatch):
    """Make every lease look as if another machine holds it, and shorten the renewal interval."""
    monkeypatch.setattr(lock, "_get_pid_namespace", lambda: "")
    monkeypatch.setattr(lock, "LEASE_RENEWAL_SECONDS", 0.2)


def test_lock_output_directory_refuses_a_second_command_until_the_first_is_killed(root, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_TIMEOUT_SECONDS", 3600)
    with hold_lock_in_subprocess(root) as holder:
        marker = storage.get_file_info(storage.join(root, "run.json"))
        with pytest.raises(storage.DirectoryLockedError, match="another skinray command"):
            acquire_and_release(root)
        assert storage.list_names(root) == [storage.LOCK_FILE, "run.json"]
        assert storage.get_file_info(marker.uri) == marker
        holder.kill()
    acquire_and_release(root)
    assert storage.list_names(root) == ["run.json"]


def test_lock_output_directory_is_exclusive_through_a_symbolic_link(tmp_path):
    (tmp_path / "link").symlink_to("run")
    with storage.lock_output_directory(tmp_path / "run", RUN), pytest.raises(storage.DirectoryLockedError):
        acquire_and_release(tmp_path / "link")


def test_lock_output_directory_admits_one_of_many_contenders(tmp_path):
    holders = []
    holder_counts = []

    def contend(index):
        with suppress(storage.DirectoryLockedError), storage.lock_output_directory(tmp_path / "run", RUN):
            holders.append(index)
            time.sleep(0.0005)
            holder_counts.append(len(holders))
            holders.remove(index)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(contend, range(1000)))
    assert set(holder_counts) == {1}


def test_lock_output_directory_leaves_no_empty_directory_after_an_error(root):
    with pytest.raises(ZeroDivisionError), storage.lock_output_directory(root, RUN):
        raise ZeroDivisionError
    assert not storage.exists(root)


def test_lock_output_directory_refuses_foreign_files_without_writing(root):
    storage.write_bytes(storage.join(root, "metrics.json"), b"the user's")
    before = list(storage.walk(root))
    with pytest.raises(InputError, match=r"other files, such as metrics\.json"):
        acquire_and_release(root)
    with pytest.raises(InputError, match="is a file"):
        acquire_and_release(storage.join(root, "metrics.json"))
    assert list(storage.walk(root)) == before
    acquire_and_release(
        root, storage.OutputKind("evaluation", is_own_output=lambda uri, names: "metrics.json" in names)
    )


def test_list_output_names_omits_system_and_temporary_files(tmp_path):
    for name in (".DS_Store", "Thumbs.db", "lost+found", storage.make_temporary_name(), "notes.tmp"):
        (tmp_path / name).touch()
    assert storage.list_output_names(tmp_path) == ["notes.tmp"]


def test_lease_of_a_remote_holder_is_refused_while_it_is_renewed(s3, remote_holders):
    with storage.lock_output_directory(s3, RUN), pytest.raises(storage.DirectoryLockedError):
        acquire_and_release(s3)
    assert storage.list_names(s3) == []


def test_lease_of_a_killed_remote_holder_expires(s3, remote_holders, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_TIMEOUT_SECONDS", 1)
    with hold_lock_in_subprocess(s3) as holder:
        holder.kill()
    acquire_and_release(s3)
    assert storage.list_names(s3) == ["run.json"]


def test_lease_taken_by_another_command_interrupts_its_holder(s3, remote_holders):
    lock_uri = storage.join(s3, storage.LOCK_FILE)
    with pytest.raises(SkinrayError, match="lost the lock"), storage.lock_output_directory(s3, RUN):
        storage.write_json(lock_uri, {"lease_id": "other"})
        time.sleep(20)
        storage.remove(lock_uri)  # reached only without an interrupt
    assert storage.read_json(lock_uri) == {"lease_id": "other"}


def test_lease_works_on_a_store_without_conditional_writes(s3, s3_proxy):
    s3_proxy.select_fault = lambda request: (501, "NotImplemented") if "If-None-Match" in request.headers else None
    with storage.lock_output_directory(s3, RUN), pytest.raises(storage.DirectoryLockedError):
        acquire_and_release(s3)


def test_initialize_resumable_directory_compares_validated_settings(tmp_path):
    def initialize(dataset_id, settings):
        storage.initialize_resumable_directory(tmp_path, RUN, dataset_id, settings, lambda stored: {"new": 5} | stored)

    storage.write_json(tmp_path / "run.json", {"format_version": 1, "dataset_id": "a", "settings": {"train": {"x": 1}}})
    initialize("a", {"train": {"x": 1}, "new": 5})
    with pytest.raises(InputError, match="new was 5 and is now 0"):
        initialize("a", {"train": {"x": 1}, "new": 0})
    with pytest.raises(InputError, match=r"train\.x was 1 and is now 2"):
        initialize("a", {"train": {"x": 2}, "new": 5})
    with pytest.raises(InputError, match="another dataset"):
        initialize("b", {"train": {"x": 1}, "new": 5})
    storage.write_json(tmp_path / "run.json", {"format_version": 1})
    with pytest.raises(InputError, match="can't read"):
        initialize("a", {})
