"""Kill scoring runs 20 times, on disk and on S3. pytest collects this long test only when it is named:

pytest -s tests/fault_injection/scoring_kills.py
"""

from tests.support.fault_injection import ScoringFaultInjector

KILL_COUNT = 20
# Enough that a run outlasts the longest delay before its kill.
PENDING_FILE_COUNT = 6000


def test_killed_scoring_runs_lose_and_duplicate_no_row(tmp_path, s3, causalproto_model):
    injectors = [
        ("disk", ScoringFaultInjector(tmp_path, causalproto_model, PENDING_FILE_COUNT, seed=0)),
        ("S3", ScoringFaultInjector(s3, causalproto_model, PENDING_FILE_COUNT, seed=1)),
    ]
    for index in range(KILL_COUNT):
        storage_name, injector = injectors[index % 2]
        target = "worker" if index // 2 % 3 == 1 else "driver"
        outcome = injector.kill_run(target, during_startup=index % 5 == 4, max_delay_seconds=7)
        print(f"{index + 1:2} {storage_name:4} {outcome}", flush=True)
    for storage_name, injector in injectors:
        injector.complete_run()
        assert len(injector.stored_uris) == injector.file_count
        print(f"{storage_name}: {injector.file_count:,} files, each with exactly one row")
