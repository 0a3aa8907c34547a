"""The `skinray report` command."""

from typing import Annotated

import typer


def report(
    source: Annotated[str, typer.Argument(help="Results, a run or its bundle, or a sweep's directory.")],
    out: Annotated[str, typer.Option(metavar="FILE.html", help="A new file, or a report to replace.")],
    model: Annotated[
        str | None, typer.Option(help="For results: the model whose rows to show. Default: the one that scored last.")
    ] = None,
    cases: Annotated[int, typer.Option(help="For results: how many diagnoses to show.")] = 200,
    evaluation: Annotated[
        str | None, typer.Option(metavar="DIR", help="For a run: its evaluation. Default: the one in or beside it.")
    ] = None,
    audit: Annotated[
        str | None, typer.Option(metavar="DIR", help="For a run: its audit. Default: the one in or beside it.")
    ] = None,
) -> None:
    """Write a review queue, or a page on a run or a sweep, as one HTML file. It may hold patient images."""
    from skinray import storage
    from skinray.report import write_report

    write_report(source, out, model, cases, evaluation, audit)
    print(f"Wrote {storage.normalize_uri(out)}")
