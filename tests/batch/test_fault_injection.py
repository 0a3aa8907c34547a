"""Scoring runs on Ray that are killed. tests/fault_injection has the long version."""

import pytest

from tests.support.fault_injection import ScoringFaultInjector

pytestmark = pytest.mark.slow


def test_killed_runs_on_disk_lose_and_repeat_nothing(tmp_path, causalproto_model):
    injector = ScoringFaultInjector(tmp_path, causalproto_model, pending_count=3000, seed=0)
    injector.kill_run("driver")
    assert 0 < len(injector.stored_uris) < injector.file_count
    injector.kill_run("worker")
    assert len(injector.stored_uris) == injector.file_count


def test_a_killed_run_on_s3_is_completed_by_the_next(s3, causalproto_model):
    injector = ScoringFaultInjector(s3, causalproto_model, pending_count=800, seed=1)
    injector.kill_run("driver")
    assert 0 < len(injector.stored_uris) < injector.file_count
    injector.complete_run()
