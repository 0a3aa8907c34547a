"""The summary tables of a finished sweep."""

from pathlib import Path

import pandas as pd
import pytest
from scipy import stats

from skinray.tuning.summary import write_summary_files
from tests.support.sweeps import simulate_sweep


def test_write_summary_files_pairs_seeds_and_escapes_names(make_store):
    scores = {0.5: [0.60, 0.70, 0.80], 2: [0.62, 0.71, 0.83]}
    store = make_store(baselines={"default": {}, "=1+1 | 50% <b>": {"model.beta": 2}}, seeds=[0, 1, 2])
    ranking, _ = simulate_sweep(store, lambda recipe: scores[recipe.model.beta][recipe.seed])
    write_summary_files(store, ranking, store.sweep.build_recipe(ranking.get_best_config().overrides, seed=0))

    row = pd.read_csv(Path(store.uri, "summary.csv")).iloc[0]
    assert row["setting"] == "'=1+1 | 50% <b>"
    # The differences have a mean of 0.02 and a standard deviation of 0.01.
    assert row["val_balanced_accuracy_p"] == pytest.approx(2 * stats.t.sf(0.02 / (0.01 / 3**0.5), df=2))
    markdown = Path(store.uri, "summary.md").read_text()
    assert "0.700 ± 0.100" in markdown
    assert r"\|" in markdown
    assert "<b>" not in markdown.replace(r"\<", "")
    latex = Path(store.uri, "summary.tex").read_text()
    assert r"0.700 $\pm$ 0.100" in latex
    assert r"50\%" in latex
