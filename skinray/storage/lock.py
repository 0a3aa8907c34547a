"""An exclusive lock on a directory, which a killed process does not keep: flock(2) on disk, a lease on S3."""

import fcntl
import json
import logging
import os
import signal
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path

import tenacity

from skinray.errors import InputError, SkinrayError
from skinray.storage import local, s3
from skinray.storage.retry import retry_on_transient_error
from skinray.storage.uri import is_local, join

LOCK_FILE = ".skinray.lock"
LEASE_RENEWAL_SECONDS = 5.0
LEASE_TIMEOUT_SECONDS = 30.0

# NoSuchKey answers an If-Match on a deleted object.
_CONDITION_FAILED_CODES = {"PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey"}

logger = logging.getLogger(__name__)


class DirectoryLockedError(InputError):
    """Another command holds the lock on an output directory."""


def lock_directory(directory: str) -> AbstractContextManager[None]:
    """Return a context manager that holds the lock on the normalized URI `directory`.

    Entering it raises DirectoryLockedError, and writes nothing, if the lock is held. It is not reentrant.
    """
    return _hold_file_lock(directory) if is_local(directory) else _hold_lease(directory)


def _build_locked_error(directory: str) -> DirectoryLockedError:
    return DirectoryLockedError(
        f"another skinray command is writing to {directory}: wait until it ends, or choose another --out"
    )


@contextmanager
def _hold_file_lock(directory: str) -> Iterator[None]:
    # NFS shares a lock between machines only if it is on a file that is open for writing.
    path = join(directory, LOCK_FILE)
    is_new_directory = not local.exists(directory)
    with local.translate_errors(directory):
        descriptor = _acquire_file_lock(directory, path)
    try:
        yield
    finally:
        with suppress(OSError):
            os.unlink(path)
        os.close(descriptor)
        if is_new_directory:
            with suppress(OSError):
                os.rmdir(directory)  # fails unless it is empty


# A holder deletes the lock file, and sometimes the directory, on release. That can fail any step of an attempt.
@tenacity.retry(
    retry=tenacity.retry_if_exception_type((FileNotFoundError, InputError))
    & tenacity.retry_if_not_exception_type(DirectoryLockedError),
    stop=tenacity.stop_after_attempt(10),
    reraise=True,
)
def _acquire_file_lock(directory: str, path: str) -> int:
    """Return a descriptor that holds the lock on the file `path`."""
    local.make_directories(directory)
    with ExitStack() as on_failure:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        on_failure.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _build_locked_error(directory) from None
        except OSError as error:
            logger.warning("Cannot lock %s (%s): run only one command on it at a time.", directory, error.strerror)
        if not os.path.samestat(os.fstat(descriptor), os.stat(path)):  # a newer command has replaced the file
            raise _build_locked_error(directory)
        on_failure.pop_all()
    return descriptor


@contextmanager
def _hold_lease(directory: str) -> Iterator[None]:
    """Hold and renew the lease. If another command takes it, interrupt the block and raise SkinrayError."""
    lease = _Lease(directory)
    lease.acquire()
    holder_thread_id = threading.get_ident()
    stop_requested = threading.Event()
    lease_lost = threading.Event()

    def renew_periodically() -> None:
        while not stop_requested.wait(LEASE_RENEWAL_SECONDS):
            try:
                if lease.renew():
                    continue
            except (OSError, InputError) as error:
                logger.debug("Could not renew the lock on %s: %s", directory, error)
                continue
            lease_lost.set()
            # Python raises KeyboardInterrupt only in the main thread.
            if holder_thread_id == threading.main_thread().ident and not stop_requested.is_set():
                signal.pthread_kill(holder_thread_id, signal.SIGINT)
            return

    renewal_thread = threading.Thread(target=renew_periodically, name="skinray-lease", daemon=True)
    renewal_thread.start()
    try:
        yield
    finally:
        stop_requested.set()
        renewal_thread.join()
        if lease_lost.is_set():
            raise SkinrayError(
                f"lost the lock on {directory}: {LOCK_FILE} was deleted, or was not renewed for "
                f"{LEASE_TIMEOUT_SECONDS:g} s and another command took it"
            )
        # A lease that cannot be deleted expires.
        with suppress(OSError, InputError):
            lease.release()


class _Lease:
    """An S3 object that names its holder. Every write is conditional, and changes the ETag."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._uri = join(directory, LOCK_FILE)
        self._holder = {
            "lease_id": uuid.uuid4().hex,
            "pid_namespace": _get_pid_namespace(),
            "pid": str(os.getpid()),
            "start_time": _get_process_start_time(os.getpid()),
        }
        self._etag = ""

    @retry_on_transient_error
    def acquire(self) -> None:
        """Take a lease that is absent, expired or held by a dead process, or raise DirectoryLockedError.

        A holder on another machine is alive if it renews the lease, so this waits for a renewal or for the expiry.
        """
        first_etag = None
        while True:
            try:
                etag, age_seconds = self._read_etag_and_age()
                holder = self._read_holder()
            except FileNotFoundError:
                if self._write(IfNoneMatch="*"):
                    return
                raise _build_locked_error(self._directory) from None
            first_etag = first_etag or etag
            is_alive = self._is_other_holder_alive(holder)
            if is_alive or etag != first_etag:
                raise _build_locked_error(self._directory)
            if is_alive is False or age_seconds > LEASE_TIMEOUT_SECONDS:
                if self._write(IfMatch=etag):
                    return
                raise _build_locked_error(self._directory)
            time.sleep(LEASE_RENEWAL_SECONDS / 5)

    def renew(self) -> bool:
        """Extend the lease. Return False if it was taken or deleted."""
        return self._write(IfMatch=self._etag)

    def release(self) -> None:
        if self._read_holder().get("lease_id") == self._holder["lease_id"]:
            s3.request_object("delete_object", self._uri)

    def _is_other_holder_alive(self, holder: dict[str, str]) -> bool | None:
        """Return whether the process `holder` is running, or None if this machine cannot tell."""
        if holder.get("lease_id") == self._holder["lease_id"]:  # written by an attempt whose response was lost
            return False
        if not self._holder["pid_namespace"] or holder.get("pid_namespace") != self._holder["pid_namespace"]:
            return None
        return _get_process_start_time(int(holder["pid"])) == holder["start_time"]

    def _read_etag_and_age(self) -> tuple[str, float]:
        """Return the ETag and the seconds since the last write, by the server's clock alone."""
        response = s3.request_object("head_object", self._uri)
        server_time = parsedate_to_datetime(response["ResponseMetadata"]["HTTPHeaders"]["date"])
        return response["ETag"], (server_time - response["LastModified"]).total_seconds()

    def _read_holder(self) -> dict[str, str]:
        with suppress(ValueError, TypeError):
            return dict(json.loads(s3.read_bytes(self._uri)))
        return {}

    def _write(self, **condition: str) -> bool:
        """Write the lease if `condition` holds. Return whether this process then holds it."""
        body = json.dumps(self._holder | {"nonce": uuid.uuid4().hex}).encode()
        try:
            self._etag = s3.request_object("put_object", self._uri, Body=body, **condition)["ETag"]
        except OSError as error:
            code = s3.get_error_code(error)
            if code == "NotImplemented" and condition:  # the store has no conditional writes
                return self._write()
            if code not in _CONDITION_FAILED_CODES:
                raise
            return self._adopt_own_write()
        return True

    def _adopt_own_write(self) -> bool:
        """Return whether the stored lease is this one. A write whose response was lost fails its own retry."""
        with suppress(FileNotFoundError):
            etag, _ = self._read_etag_and_age()
            if self._read_holder().get("lease_id") == self._holder["lease_id"]:
                self._etag = etag
                return True
        return False


def _get_pid_namespace() -> str:
    """Return a string that is equal for processes that share process ids, or "" without Linux's /proc."""
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot_id} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"
    except OSError:
        return ""


def _get_process_start_time(pid: int) -> str:
    """Return the start time of process `pid` in clock ticks since boot, or "" if it has exited."""
    try:
        # Fields 3 and 22 of proc_pid_stat(5). Field 2, the command in parentheses, may contain spaces.
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return ""
    return "" if fields[0] == "Z" else fields[19]
