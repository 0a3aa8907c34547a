"""Decode in child processes, so that a file which crashes or hangs an image library fails alone."""

import os
import queue
import signal
import socket
import subprocess
import sys
import time
import weakref
from contextlib import suppress
from multiprocessing.connection import Connection

from skinray import images
from skinray.images.decoder import Frame
from skinray.images.errors import DecoderKilledError, ImageError

# CPU time depends on the file, so exceeding it is a permanent error. Elapsed time also depends on the machine's load.
CPU_TIMEOUT_SECONDS = 60
ELAPSED_TIMEOUT_SECONDS = 120
_EXIT_TIMEOUT_SECONDS = 10
# The delay before each attempt, which lets concurrent decodes finish and free their memory.
_ATTEMPT_DELAYS_SECONDS = (0.0, 0.1, 1.0)
_MAX_CRASH_COUNT = 2
_MAX_START_ATTEMPTS = 3
# The kernel and Ray both free memory with SIGKILL. SIGALRM is the elapsed-time limit.
_TRANSIENT_EXIT_CODES = frozenset({-signal.SIGKILL, -signal.SIGTERM, -signal.SIGHUP, -signal.SIGALRM})
_KILLED_MESSAGE = "the decoder process was killed or stalled, usually for lack of memory; the file may be intact"


class DecoderPool:
    """A thread-safe pool of up to `process_count` processes that decode to `size` × `size` frames."""

    def __init__(self, process_count: int, size: int) -> None:
        self._decoders = [_DecoderProcess(size) for _ in range(process_count)]
        # Last in, first out: a process starts only once all the running ones are busy.
        self._idle_decoders: queue.LifoQueue[_DecoderProcess] = queue.LifoQueue()
        for decoder in self._decoders:
            self._idle_decoders.put(decoder)
        self.close = weakref.finalize(self, _stop_decoders, self._decoders)

    def start(self) -> None:
        """Start one process ahead of the first image."""
        self._decoders[-1].start()

    def decode(self, data: bytes) -> Frame:
        """Return `decode_image(data, size)`, retrying in a new process if the decoder dies.

        Raises `ImageError` if `data` is invalid or repeatedly crashes the decoder, and its subclass
        `DecoderKilledError` if the attempts failed for lack of memory or by an external signal.
        """
        decoder = self._idle_decoders.get()
        try:
            return decoder.decode(data)
        finally:
            self._idle_decoders.put(decoder)


class _DecoderProcess:
    """One child process, restarted on demand. Only one thread may use it at a time."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        self.stop()
        parent_socket, child_socket = socket.socketpair()
        with child_socket:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(child_socket.fileno()), str(self._size)],
                pass_fds=[child_socket.fileno()],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
            )
        self._connection = Connection(parent_socket.detach())
        self._is_ready = False

    def stop(self, timeout_seconds: float = 0) -> int | None:
        """Kill the process unless it exits within `timeout_seconds`, and return its exit code."""
        process = self._process
        if process is None:
            return None
        self._process = None
        with suppress(subprocess.TimeoutExpired):
            process.wait(timeout_seconds)
        process.kill()
        self._connection.close()
        return process.wait()

    def decode(self, data: bytes) -> Frame:
        crash_count = 0
        for delay_seconds in _ATTEMPT_DELAYS_SECONDS:
            if delay_seconds:
                time.sleep(delay_seconds)
            self._ensure_running()
            try:
                self._connection.send_bytes(data)
                response: Frame | ImageError = self._connection.recv()
            except (EOFError, OSError):
                if self.stop(_EXIT_TIMEOUT_SECONDS) not in _TRANSIENT_EXIT_CODES:
                    crash_count += 1
                if crash_count == _MAX_CRASH_COUNT:
                    raise ImageError(
                        f"the file crashed the decoder, or took it more than {CPU_TIMEOUT_SECONDS} seconds"
                    ) from None
                continue
            if isinstance(response, ImageError):
                raise response
            return response
        raise DecoderKilledError(_KILLED_MESSAGE)

    def _ensure_running(self) -> None:
        """Start the process if necessary, and wait until it is ready. A failed start is never blamed on a file."""
        for _ in range(_MAX_START_ATTEMPTS):
            if self._process is None or self._process.poll() is not None:
                self.start()
            try:
                self._is_ready = self._is_ready or self._connection.recv()
                return
            except (EOFError, OSError):
                exit_code = self.stop(_EXIT_TIMEOUT_SECONDS)
        if exit_code in _TRANSIENT_EXIT_CODES:
            raise DecoderKilledError(_KILLED_MESSAGE)
        raise RuntimeError(f"the image decoder's process does not start (exit code {exit_code})")


def _stop_decoders(decoders: list[_DecoderProcess]) -> None:
    for decoder in decoders:
        decoder.stop()


def _serve_requests(connection: Connection, size: int) -> None:
    """Run the child's loop: send a frame or an exception for each encoded image, until `connection` closes."""
    # The parent decides when to stop, and its exit closes the connection.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGALRM, signal.SIGPROF})
    with suppress(EOFError, ConnectionError):
        connection.send(True)
        while True:
            response: Frame | ImageError
            try:
                data = connection.recv_bytes()
                _set_timeouts(CPU_TIMEOUT_SECONDS, ELAPSED_TIMEOUT_SECONDS)
                response = images.decode_image(data, size)
            except ImageError as error:
                response = error
            except MemoryError:
                # Exit as the kernel's out-of-memory killer would make it, since the request may be only partly read.
                signal.raise_signal(signal.SIGKILL)
            _set_timeouts(0, 0)
            connection.send(response)


def _set_timeouts(cpu_seconds: int, elapsed_seconds: int) -> None:
    """Arm the timers whose signals terminate this process. Zero disarms a timer."""
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    signal.setitimer(signal.ITIMER_REAL, elapsed_seconds)


if __name__ == "__main__":
    _serve_requests(Connection(int(sys.argv[1])), int(sys.argv[2]))
