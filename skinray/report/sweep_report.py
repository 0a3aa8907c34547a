"""The report of a sweep: its ranking, the effect of each hyperparameter, and its failed trials."""

import io

import pandas as pd

from skinray import storage, tuning
from skinray.errors import InputError
from skinray.rendering import render_template
from skinray.report import plots


def render_sweep_report(sweep_uri: str) -> str:
    """Return the HTML page of the finished sweep in `sweep_uri`."""

    def open_file(filename: str) -> io.BytesIO:
        return io.BytesIO(storage.read_bytes(storage.join(sweep_uri, filename)))

    if not storage.exists(storage.join(sweep_uri, tuning.SUMMARY_MARKDOWN_FILE)):
        raise InputError(f"the sweep in {sweep_uri} is not finished: rerun its `skinray tune` command to resume it")
    trials = pd.read_parquet(open_file(tuning.TRIALS_TABLE_FILE))
    summary = pd.read_csv(open_file(tuning.SUMMARY_CSV_FILE), dtype={"setting": str})
    metric = storage.read_json(storage.join(sweep_uri, tuning.SWEEP_FILE))["settings"]["metric"]
    return render_template(
        "sweep.html",
        "skinray.report",
        table=tuning.format_summary_table(summary),
        caption=open_file(tuning.SUMMARY_MARKDOWN_FILE).read().decode().splitlines()[-1],
        charts=_plot_hyperparameters(trials, tuning.read_trial_configs(sweep_uri), metric),
        failed_trials=trials[trials["error"].notna()].to_dict("records"),
        synthetic=False,
    )


def _plot_hyperparameters(trials: pd.DataFrame, configs: list[tuning.TrialConfig], metric: str) -> list[str]:
    """Return a chart of the validation `metric` for each searched hyperparameter, and one for the baselines."""
    score_column = f"val_{metric}"
    score_label = f"validation {metric.replace('_', ' ')}"
    scored_trials = trials.dropna(subset=score_column)
    is_baseline = scored_trials["setting"].isin([config.name for config in configs if config.is_baseline])
    searched_keys = dict.fromkeys(key for config in configs if not config.is_baseline for key in config.overrides)
    charts = []
    for key in searched_keys:
        if key in trials and len(rows := scored_trials[~is_baseline].dropna(subset=key)):
            charts.append(plots.plot_scores_by_value(key, rows[key], rows[score_column], score_label))
    if len(rows := scored_trials[is_baseline]):
        charts.append(plots.plot_scores_by_value("baselines", rows["setting"], rows[score_column], score_label))
    return charts
