"""Summarize results over seeds."""

import pandas as pd
from scipy import stats


def format_confidence_intervals(rows: pd.DataFrame) -> str:
    """Return a table with, for each `name` in `rows`, each column's mean ± the half-width of its 95% t-interval."""

    def format_interval(values: pd.Series) -> str:
        half_width = stats.t.ppf(0.975, len(values) - 1) * values.sem()
        return f"{values.mean():.3f} ± {half_width:.3f}"

    return rows.drop(columns="seed").groupby("name", sort=False).agg(format_interval).T.to_string()
