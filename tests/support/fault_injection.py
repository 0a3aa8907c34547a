"""Kill scoring runs at random times, and check that no row is lost or duplicated."""

import random
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Literal

import duckdb
import pandas as pd
import psutil

from skinray import storage
from skinray.results.commit_log import CommitLog, count_commits, drop_compacted_parts, parse_part_names
from tests.support.archives import encode_lesion
from tests.support.programs import SKINRAY
from tests.support.waiting import wait_until

TIMEOUT_SECONDS = 300
SCORING_ACTOR_TITLE = "ray::MapWorker"


class ScoringFaultInjector:
    """An archive and its RESULTS below `root`. The archive grows, so that each run has `pending_count` new files."""

    def __init__(self, root: storage.Uri, model: storage.Uri, pending_count: int, seed: int) -> None:
        self._archive = storage.join(root, "archive")
        self._results = storage.join(root, "results")
        self._command = [SKINRAY, "score", self._archive, f"--model={model}", f"--out={self._results}", "--workers=2"]
        self._pending_count = pending_count
        self._random = random.Random(seed)
        self.file_count = 0
        self.stored_uris: set[str] = set()

    def kill_run(
        self, target: Literal["driver", "worker"], during_startup: bool = False, max_delay_seconds: float = 2
    ) -> str:
        """Start a run, kill one of its `target` processes, check RESULTS, and return a description of the outcome.

        Unless `during_startup`, the kill comes within `max_delay_seconds` of the run's first commit.
        """
        self._add_files(self._pending_count - (self.file_count - len(self.stored_uris)))
        initial_commit_count = count_result_commits(self._results)
        start_time = time.monotonic()
        with psutil.Popen(self._command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
            try:
                if during_startup:
                    time.sleep(self._random.uniform(0.5, 10))
                    _wait_while_running(run, lambda: target == "driver" or find_processes(run, SCORING_ACTOR_TITLE))
                else:
                    _wait_while_running(run, lambda: count_result_commits(self._results) > max(initial_commit_count, 1))
                    time.sleep(self._random.uniform(0, max_delay_seconds))
                descendants = run.children(recursive=True)
                assert run.poll() is None, "the run ended before it was killed: raise pending_count"
                (run if target == "driver" else self._choose_worker(run)).kill()
                kill_seconds = time.monotonic() - start_time
                output, _ = run.communicate(timeout=TIMEOUT_SECONDS)
            finally:
                with suppress(psutil.NoSuchProcess):
                    run.kill()
        if target == "worker":
            assert run.returncode == 0, output
        wait_until(lambda: not any(map(_is_alive, descendants)), TIMEOUT_SECONDS)
        self._check_results(is_complete=target == "worker")
        return f"{target} killed after {kill_seconds:4.1f} s; {len(self.stored_uris):,} of {self.file_count:,} rows"

    def complete_run(self) -> None:
        """Score the archive without a fault, and check that every file has exactly one row."""
        run = subprocess.run(self._command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
        assert run.returncode == 0, run.stderr
        self._check_results(is_complete=True)

    def _choose_worker(self, run: psutil.Process) -> psutil.Process:
        """Return a random actor or decoder of `run`. An actor is twice as likely as each decoder."""
        actors = find_processes(run, SCORING_ACTOR_TITLE)
        assert actors, "the actors exited before one was killed: raise pending_count"
        return self._random.choice([process for actor in actors for process in (actor, actor, *actor.children())])

    def _check_results(self, is_complete: bool) -> None:
        if not count_result_commits(self._results):
            assert not self.stored_uris
            assert not is_complete
            return
        filesystem, path = storage.get_filesystem(self._results)
        uris = pd.read_parquet(path, filesystem=filesystem)["uri"]
        duckdb_settings = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
        with duckdb.connect(config=duckdb_settings) as database:
            if not storage.is_local(self._results):
                database.register_filesystem(filesystem)
            rows = database.execute("select uri from read_parquet(?)", [f"{self._results}/*.parquet"]).fetchall()
        assert sorted(uris) == sorted(uri for (uri,) in rows)
        parts = parse_part_names(storage.list_names(self._results))
        is_compaction_interrupted = not is_complete and len(drop_compacted_parts(parts)) < len(parts)
        assert is_compaction_interrupted or uris.is_unique, "a row is duplicated"
        assert self.stored_uris <= set(uris), "a stored row was lost"
        self.stored_uris = set(uris)
        if is_complete:
            assert self.stored_uris == set(map(self._get_file_uri, range(self.file_count))), "a row is missing"

    def _get_file_uri(self, index: int) -> str:
        return f"{self._archive}/{index // 1000}/{index}.jpg"

    def _add_files(self, count: int) -> None:
        """Add `count` images to the archive, every fiftieth of them truncated."""

        def write_file(index: int) -> None:
            data = encode_lesion(index % 16)
            storage.write_bytes(self._get_file_uri(index), data if index % 50 else data[:500])

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(write_file, range(self.file_count, self.file_count + count)))
        self.file_count += count


def count_result_commits(results_uri: str) -> int:
    return count_commits(CommitLog(results_uri).list_live_parts())


def find_processes(parent: psutil.Process, title_prefix: str) -> list[psutil.Process]:
    """Return the descendants of `parent` whose command line starts with `title_prefix`."""
    processes = []
    for process in parent.children(recursive=True):
        with suppress(psutil.Error):
            if " ".join(process.cmdline()).startswith(title_prefix):
                processes.append(process)
    return processes


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _wait_while_running(run: psutil.Popen, condition: Callable[[], object]) -> None:
    """Wait until `condition` is true. Fail with the output of `run` if it exits first."""
    wait_until(lambda: run.poll() is not None or condition(), TIMEOUT_SECONDS)
    assert run.poll() is None, run.communicate()[0]
