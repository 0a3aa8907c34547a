"""Loading and validating sweep files."""

import pytest

from skinray.errors import InputError
from skinray.tuning import load_sweep


@pytest.mark.parametrize("name", ["causalproto", "mica", "causalproto-ablation", "mica-ablation", "mica-labels"])
def test_load_sweep_loads_every_shipped_sweep(name):
    assert load_sweep(name).build_recipe({}, seed=0).model.kind == name.partition("-")[0]


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"space.seed": [1, 2]}, "under `seeds`"),
        ({"seeds": [1, 1]}, "twice"),
        ({"space.model.betta": [1]}, "`model.beta`"),
        ({"space.model.beta": [-1]}, "model.beta"),
        ({"trails": 5}, "`trials`"),
        ({"search": "grid"}, "list of values"),
        ({"trials": 2}, "too small"),
    ],
)
def test_load_sweep_rejects_an_invalid_sweep(overrides, cause):
    with pytest.raises(InputError, match=cause):
        load_sweep("causalproto", overrides)
