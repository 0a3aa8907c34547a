import pytest
from hypothesis import given
from hypothesis import strategies as st

from skinray.cluster import WorkerPlan, is_autoscaler_enabled, plan_workers
from skinray.cluster.resources import compute_worker_plan
from skinray.errors import InputError


def test_plan_workers_rejects_counts_that_cannot_fit(cluster: None) -> None:
    assert not is_autoscaler_enabled()
    with pytest.raises(InputError, match="cannot fit 100000 workers"):
        plan_workers(100_000)
    with pytest.raises(InputError, match="at least 1"):
        plan_workers(0)


@pytest.mark.parametrize(
    ("nodes", "requested_count", "cpu_default", "expected"),
    [
        ([{"CPU": 2}], None, None, (2, 0.5, 0, 1)),
        ([{"CPU": 2}], None, 1, (1, 1, 0, 2)),
        ([{"CPU": 16}] * 4, 1, None, (1, 8, 0, 16)),
        ([{"CPU": 4}, {"CPU": 32, "GPU": 4}], None, 1, (4, 4, 1, 8)),
    ],
)
def test_compute_worker_plan_sizes_workers_from_the_nodes(nodes, requested_count, cpu_default, expected) -> None:
    assert compute_worker_plan(nodes, requested_count, cpu_default) == WorkerPlan(*expected)


@given(st.integers(1, 200), st.integers(1, 8), st.integers(1, 8))
def test_split_gpus_fits_all_workers(core_count: int, gpu_count: int, workers_per_gpu: int) -> None:
    plan = compute_worker_plan([{"CPU": core_count, "GPU": gpu_count}], None, None).split_gpus(workers_per_gpu)
    assert plan.count == gpu_count * workers_per_gpu
    assert int(1 / plan.gpus) == workers_per_gpu
    assert plan.count * plan.cpus <= core_count - 1 + 1e-9
    assert plan.threads == 1 or plan.threads * plan.count <= core_count


@given(st.integers(1, 200), st.data())
def test_compute_worker_plan_leaves_one_core_unreserved(core_count: int, data: st.DataObject) -> None:
    count = data.draw(st.integers(1, 2 * core_count))
    plan = compute_worker_plan([{"CPU": core_count}], count, None)
    assert plan.count * plan.cpus <= core_count - 1 + 1e-9
    assert plan.cpus <= 1 or plan.cpus == int(plan.cpus)
    assert plan.threads == 1 or plan.threads * count <= core_count
