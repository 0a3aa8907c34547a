import torch
from hypothesis import given
from hypothesis import strategies as st

from skinray.config import OptimizationConfig
from skinray.devices import CPU
from skinray.models import Targets
from skinray.training import DistributedContext
from skinray.training.data.feature_store import InMemoryFeatureStore
from skinray.training.data.loader import BatchLoader


@given(st.lists(st.integers(1, 60), min_size=2, max_size=4), st.sampled_from([0, 0.5, 1]), st.integers(2, 40))
def test_the_sampler_gives_each_row_its_expected_count_in_an_epoch(class_counts, balance, batch_size):
    labels = torch.repeat_interleave(torch.tensor(class_counts))
    store = InMemoryFeatureStore({"index": torch.arange(len(labels))[None]})
    loader = BatchLoader(store, Targets(labels, torch.empty(len(labels), 0)), DistributedContext(CPU))
    config = OptimizationConfig(batch_size=batch_size, balance=balance)
    batches = list(loader.iter_batches(config, torch.Generator().manual_seed(0)))
    assert all(torch.equal(labels[batch.activations["index"]], batch.targets.labels) for batch in batches)
    sample_counts = torch.bincount(torch.cat([batch.activations["index"] for batch in batches]), minlength=len(labels))
    weights = torch.tensor(class_counts, dtype=torch.double)[labels] ** -balance
    assert (sample_counts - weights / weights.sum() * len(labels)).abs().max() < 1
