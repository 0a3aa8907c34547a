"""Writes a finished sweep's files: the table of trials, the summary in three formats, and the best recipe."""

import json
import warnings
from statistics import fmean, stdev
from typing import Literal

import pandas as pd
import yaml
from scipy.stats import ttest_rel

from skinray import storage
from skinray.config import METRIC_NAMES, Recipe
from skinray.escaping import escape_markdown, escape_spreadsheet_cell
from skinray.tuning.ranking import TrialRanking
from skinray.tuning.trial_store import TRIALS_TABLE_FILE, TrialConfig, TrialStore

BEST_RECIPE_FILE = "best.yaml"
SUMMARY_CSV_FILE = "summary.csv"
SUMMARY_LATEX_FILE = "summary.tex"
SUMMARY_MARKDOWN_FILE = "summary.md"
"""Written last, so its existence marks the sweep as finished."""

_TEST_METRICS = (*METRIC_NAMES, "nmi", "purity", "div")

_Split = Literal["val", "test"]
_SummaryRow = dict[str, str | float | None]


def write_trials_table(sweep_uri: str, ranking: TrialRanking) -> None:
    """Write a Parquet table with one row for each finished trial of `ranking` into `sweep_uri`."""
    rows = []
    for config in ranking.configs:
        for trial in ranking.get_finished_trials(config):
            row = {"setting": config.name}
            row |= trial.model_dump(exclude={"config_index", "validation_metrics", "test_metrics"})
            columns = {f"val_{name}": value for name, value in trial.validation_metrics.items()}
            columns |= {f"test_{name}": value for name, value in (trial.test_metrics or {}).items()}
            overrides = {
                key: json.dumps(value) if isinstance(value, list) else value for key, value in config.overrides.items()
            }
            rows.append({**row, **columns, **overrides})
    storage.write_bytes(storage.join(sweep_uri, TRIALS_TABLE_FILE), pd.DataFrame(rows).to_parquet(index=False))


def build_summary_table(ranking: TrialRanking) -> pd.DataFrame:
    """Return one row for each configuration of `ranking`: the ranked ones in order, then the others."""
    ranked_configs = ranking.rank_configs()
    best_config = ranking.get_best_config()
    first_baseline = next((config for config in ranked_configs if config.is_baseline and config.index == 0), None)
    rows: list[_SummaryRow] = []
    for config in ranked_configs:
        status = "winner" if config is best_config else "complete"
        rows.append({"setting": config.name, "status": status, **_compute_statistics(ranking, config, first_baseline)})
    for config in ranking.configs:
        if config not in ranked_configs:
            failed_trial = ranking.find_failed_trial(config)
            status = failed_trial.status if failed_trial else "stopped" if config.is_pruned else "unranked"
            rows.append({"setting": config.name, "status": status})
    return pd.DataFrame(rows).dropna(axis=1, how="all")


def format_summary_table(summary: pd.DataFrame) -> pd.DataFrame:
    """Return `summary` with string cells, each mean joined with its standard deviation."""
    table = summary[["setting", "status"]].copy()
    for column in summary.columns[2:]:
        metric, _, statistic = column.rpartition("_")
        heading = metric.replace("_", " ")
        if statistic == "p":
            table[f"{heading} p"] = summary[column].map("{:.2g}".format, na_action="ignore")
        elif statistic == "mean":
            table[heading] = summary[column].map("{:.3f}".format, na_action="ignore")
        else:
            table[heading] += summary[column].map(" ± {:.3f}".format, na_action="ignore")
    return table.fillna("")


def write_summary_files(store: TrialStore, ranking: TrialRanking, best_recipe: Recipe) -> None:
    """Write the tables of `ranking` and `best_recipe` into `store`, which marks the sweep as finished."""
    summary = build_summary_table(ranking)
    table = format_summary_table(summary)
    caption = f"Mean ± standard deviation over {len(store.sweep.seeds)} seeds, ranked on validation data."
    if store.sweep.baselines:
        caption += " p: two-sided paired t-test against the first baseline, uncorrected."
    if store.dataset.summary.synthetic:
        caption += " The lesions are synthetic."
    markdown_rows = [table.columns, ["---"] * table.shape[1], *table.map(escape_markdown).to_numpy()]
    latex = table.style.hide().format(escape="latex").to_latex(hrules=True, caption=caption)
    contents = {
        BEST_RECIPE_FILE: yaml.safe_dump(best_recipe.model_dump(exclude_none=True), sort_keys=False),
        SUMMARY_CSV_FILE: summary.assign(setting=summary["setting"].map(escape_spreadsheet_cell)).to_csv(index=False),
        SUMMARY_LATEX_FILE: latex.replace("±", r"$\pm$"),
        SUMMARY_MARKDOWN_FILE: "".join(f"| {' | '.join(row)} |\n" for row in markdown_rows) + f"\n{caption}\n",
    }
    write_trials_table(store.uri, ranking)
    for filename, text in contents.items():
        storage.write_bytes(storage.join(store.uri, filename), text.encode())


def _compute_statistics(ranking: TrialRanking, config: TrialConfig, baseline: TrialConfig | None) -> _SummaryRow:
    """Return each metric's mean and standard deviation for `config`, and the sweep metric's p against `baseline`."""
    columns: list[tuple[_Split, str]] = [("val", ranking.sweep.metric)]
    columns += [("test", metric) for metric in _TEST_METRICS]
    row: _SummaryRow = {}
    for split, metric in columns:
        values = _get_metric_values(ranking, config, split, metric)
        row[f"{split}_{metric}_mean"] = fmean(values) if values else None
        row[f"{split}_{metric}_std"] = stdev(values) if len(values) > 1 else None
        if metric == ranking.sweep.metric:
            baseline_values = _get_metric_values(ranking, baseline, split, metric) if baseline else []
            row[f"{split}_{metric}_p"] = _compute_p_value(values, baseline_values)
    return row


def _get_metric_values(ranking: TrialRanking, config: TrialConfig, split: _Split, metric: str) -> list[float]:
    """Return `metric` on `split` for each seed of `config`, or an empty list if any seed lacks it."""
    values = []
    for trial in ranking.get_finished_trials(config):
        metrics = trial.validation_metrics if split == "val" else trial.test_metrics or {}
        if (value := metrics.get(metric)) is None:
            return []
        values.append(value)
    return values


def _compute_p_value(values: list[float], baseline_values: list[float]) -> float | None:
    """Return the p-value of a two-sided paired t-test, or None where the test is undefined."""
    if len(values) < 2 or len(values) != len(baseline_values) or values == baseline_values:
        return None
    # SciPy warns of precision loss if all the differences are equal.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return float(ttest_rel(values, baseline_values).pvalue)
