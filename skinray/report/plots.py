"""Matplotlib charts. Each public function returns an SVG data URI."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.metrics import roc_curve

from skinray.metrics import Labels, Probabilities, compute_reliability_bins
from skinray.rendering import encode_data_uri

MAX_CURVES = 10
_MAX_POINTS_WITH_MARKERS = 14
_MAX_LABEL_LENGTH = 32
_RC_PARAMS: Any = {
    "text.parse_math": False,  # labels are user text, in which a dollar sign must not start mathtext
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}

Curve = tuple[Sequence[float], Sequence[float]]
"""The x and y coordinates of a line."""


def plot_curves(curves: Mapping[str, Curve], x_label: str, y_label: str, show_diagonal: bool = False) -> str:
    """Plot the first MAX_CURVES of `curves`, with their keys as the legend."""
    names = list(curves)[:MAX_CURVES]

    def draw_axes(axes: Axes) -> None:
        handles = []
        for x, y in map(curves.__getitem__, names):
            handles += axes.plot(x, y, marker="." if len(x) <= _MAX_POINTS_WITH_MARKERS else None)
        if show_diagonal:
            _draw_diagonal(axes)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=x_label == "epoch"))
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.legend(handles, [_truncate_label(name) for name in names], frameon=False, fontsize=8)

    return _render_svg(draw_axes)


def plot_roc_curves(titles: list[str], labels: Labels, probabilities: Probabilities) -> str:
    """Plot a one-vs-rest ROC curve for each class that has both positives and negatives in `labels`."""
    class_indices = [index for index in np.unique(labels) if (labels != index).any()]
    curves = {titles[index]: roc_curve(labels == index, probabilities[:, index])[:2] for index in class_indices}
    return plot_curves(curves, "1 − specificity", "sensitivity", show_diagonal=True)


def plot_reliability_diagram(labels: Labels, probabilities: Probabilities, prior: Sequence[float]) -> str:
    """Plot accuracy against confidence, with the images weighted to match the class `prior`."""
    bins = compute_reliability_bins(labels, probabilities, prior)

    def draw_axes(axes: Axes) -> None:
        _draw_diagonal(axes)
        axes.scatter(bins.confidence, bins.accuracy, 10 + 400 * bins.fraction, clip_on=False)
        axes.set(xlabel="confidence (larger dots hold more images)", ylabel="accuracy")

    return _render_svg(draw_axes)


def plot_scores_by_value(parameter_name: str, values: pd.Series, scores: pd.Series, score_label: str) -> str:
    """Plot the `scores` of trials against their `values` of one hyperparameter, and the mean score of each value."""
    means = scores.groupby(values).mean()

    def draw_axes(axes: Axes) -> None:
        if pd.api.types.is_numeric_dtype(values) and not pd.api.types.is_bool_dtype(values):
            axes.plot(values, scores, ".", means.index, means, "_", markersize=10)
            use_log_scale = values.min() > 0 and values.max() > 10 * values.min()
            axes.set(xlabel=parameter_name, ylabel=score_label, xscale="log" if use_log_scale else "linear")
            axes.xaxis.set_major_formatter("{x:g}")
        else:
            axes.plot(scores, means.index.get_indexer(values), ".", means, range(len(means)), "|", markersize=10)
            axes.set_yticks(range(len(means)), [_truncate_label(str(value)) for value in means.index])
            axes.set(xlabel=score_label, title=parameter_name)

    return _render_svg(draw_axes)


def _draw_diagonal(axes: Axes) -> None:
    axes.plot([0, 1], [0, 1], ":", color="grey")


def _truncate_label(label: str) -> str:
    return label if len(label) <= _MAX_LABEL_LENGTH else label[: _MAX_LABEL_LENGTH - 1] + "…"


def _render_svg(draw_axes: Callable[[Axes], None]) -> str:
    """Call `draw_axes` on a new figure, and return the figure as an SVG data URI."""
    buffer = io.BytesIO()
    # The browser renders the text, so Matplotlib's warnings about glyphs missing from its own font don't apply.
    with matplotlib.rc_context(_RC_PARAMS), warnings.catch_warnings(action="ignore", category=UserWarning):
        figure = Figure((4.4, 3.2), layout="constrained")
        draw_axes(figure.subplots())
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return encode_data_uri(buffer.getvalue(), "svg+xml")
