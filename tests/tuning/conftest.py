import pytest

from skinray.tuning.sweep_config import SweepConfig
from skinray.tuning.trial_store import TrialStore


@pytest.fixture
def make_store(lesions, tmp_path):
    """Return a function that builds the TrialStore of a sweep with the given fields, by default of CausalProto."""
    return lambda **fields: TrialStore(str(tmp_path), SweepConfig(**{"recipe": "causalproto"} | fields), lesions)
