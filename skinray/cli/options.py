"""Options and output that several commands have in common."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a setting. Repeatable.")
]
Data = Annotated[str, typer.Option(metavar="DATASET", help="A dataset from `skinray prepare`.")]
Model = Annotated[str, typer.Argument(help="A run or its bundle.")]
Split = Annotated[str, typer.Option(help="train, val or test.")]


def format_metrics(metrics: Mapping[str, Any]) -> str:
    """Return one line with the image count `metrics["n"]` and each summary metric that is defined."""
    from skinray.config import METRIC_NAMES

    values = [f"{name} {metrics[name]:.3f}" for name in METRIC_NAMES if metrics.get(name) is not None]
    return ", ".join([f"{metrics['n']:,} images", *values])
