"""Real Ray Train workers, compared with one process."""

import pytest
import torch

from skinray.cluster import plan_workers
from skinray.devices import CPU
from skinray.errors import WorkerError
from skinray.training import CACHED_SPLITS, DistributedContext, Trainer, run_distributed, workers
from skinray.training.step import TrainStep
from tests.support.recipes import build_alignment, build_tiny_recipe

OVERRIDES_BY_RECIPE = {
    "causalproto": {},
    "causalproto-paper": {"augment__rotation": 30},
    "blackbox": {"model__tuned_stages": 2},
    "mica": {"model__lambda1": 1, "model__lambda2": 1, "model__lambda3": 1},
}


@pytest.fixture(scope="module")
def step_results(cluster, lesions, tmp_path_factory):
    """The results of one step of each recipe: in this process, and on two workers."""
    recipes = {
        name: build_tiny_recipe(name, precision="float32", model__dropout=0, train__batch_size=15, **overrides)
        for name, overrides in OVERRIDES_BY_RECIPE.items()
    }

    def run_one_step(distributed, shard_stream, cache_uri):
        results = {}
        for name, recipe in recipes.items():
            trainer = Trainer(recipe, lesions, distributed, cache_uri)
            trainer.fill_feature_cache(CACHED_SPLITS, None if results else shard_stream)
            objective = model = trainer.build_model()
            cache = trainer.build_feature_cache(model)
            train_loader, val_loader = (trainer.build_loader(model, cache, split) for split in CACHED_SPLITS)
            if name == "blackbox":
                torch.nn.init.normal_(model.head.weight)
            if name == "mica":
                objective = build_alignment(model, list(torch.randn(6, 2, 8)))
                torch.nn.init.normal_(objective.cavs)
            step = TrainStep(objective.train(), recipe.train, torch.zeros(()), distributed)
            batch = next(train_loader.iter_batches(recipe.train, torch.Generator().manual_seed(0)))
            assert len(batch.targets.labels) % 2 == len(val_loader) % 2 == 1
            losses = step.forward_backward(batch)
            parameters = dict(objective.named_parameters())
            results[name] = {
                "losses": {term: loss.item() for term, loss in losses.items()},
                "gradients": {key: value.grad.numpy() for key, value in parameters.items() if value.grad is not None},
                "validation": val_loader.compute_output(objective.eval()).values.numpy(),
            }
        return results

    local_uri = str(tmp_path_factory.mktemp("local"))
    shared_uri = str(tmp_path_factory.mktemp("shared"))
    distributed_results = run_distributed(
        lambda distributed, shard_stream: run_one_step(distributed, shard_stream, shared_uri),
        lesions,
        plan_workers(2),
        shared_uri,
        "step",
    )
    return run_one_step(DistributedContext(CPU), None, local_uri), distributed_results


@pytest.mark.parametrize("name", OVERRIDES_BY_RECIPE)
def test_two_workers_give_the_losses_and_gradients_of_one(step_results, name):
    expected, actual = (results[name] for results in step_results)
    assert actual["losses"] == pytest.approx(expected["losses"], rel=1e-4, abs=1e-6)
    assert actual["gradients"].keys() == expected["gradients"].keys()
    assert sum(gradient.any() for gradient in expected["gradients"].values()) >= 5
    for key, gradient in expected["gradients"].items():
        assert abs(actual["gradients"][key] - gradient).max(initial=0) <= 1e-3 * abs(gradient).max(initial=0) + 1e-7, (
            key
        )


@pytest.mark.parametrize("name", OVERRIDES_BY_RECIPE)
def test_two_workers_evaluate_each_row_of_an_uneven_split_once(step_results, name, lesions):
    expected, actual = (results[name]["validation"] for results in step_results)
    assert len(actual) == lesions.count_rows("val")
    assert actual == pytest.approx(expected, abs=1e-4)


def test_run_distributed_reports_the_whole_traceback_of_a_worker(cluster, lesions, tmp_path, monkeypatch):
    long_message = "x" * 3000

    def raise_in_worker(distributed, shard_stream):
        raise ValueError(f"{long_message}\nthe last line")

    monkeypatch.setattr(workers, "MAX_RESTARTS", 0)
    with pytest.raises(WorkerError, match=r"the same command resumes it.*ValueError: the last line") as error_info:
        run_distributed(raise_in_worker, lesions, plan_workers(1), str(tmp_path), "failing")
    assert "in raise_in_worker" in error_info.value.worker_traceback
    assert long_message in error_info.value.worker_traceback
