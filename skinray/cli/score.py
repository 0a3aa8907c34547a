"""`skinray score`."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from skinray import batch
from skinray.errors import SkinrayError

logger = logging.getLogger(__name__)


def score(
    archive: Annotated[str, typer.Argument(help="A directory or S3 prefix of images, or one image.")],
    model: Annotated[str, typer.Option(help="A model bundle, or the run that made it.")],
    out: Annotated[str, typer.Option(help="The directory or S3 prefix that holds the results.")],
    endpoint: Annotated[
        str | None, typer.Option(help="Score through the deployment at this URL. --out must name its results.")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(help="GPUs to use, or else Ray actors. Default: every GPU, else one per two cores.")
    ] = None,
    max_error_share: Annotated[
        float, typer.Option(help="Fail if more than this fraction of the new files is unreadable.")
    ] = 0.5,
    retry_errors: Annotated[
        bool, typer.Option("--retry-errors", help="Also score the files whose current row is an error.")
    ] = False,
    pushgateway: Annotated[
        str | None,
        typer.Option(metavar="URL", envvar="SKINRAY_PUSHGATEWAY", help="Push the run's metrics to this Pushgateway."),
    ] = None,
) -> None:
    """Score the images of an archive that are new or changed, with explanations."""
    try:
        with _show_progress() as update_progress:
            summary = batch.score_archive(
                archive,
                model,
                out,
                workers=workers,
                endpoint=endpoint,
                max_error_share=max_error_share,
                retry_errors=retry_errors,
                progress=update_progress,
            )
    except Exception:
        if pushgateway:
            with _log_push_error():
                batch.push_failure(out, pushgateway)
        raise
    print(summary)
    if summary.failure:
        if pushgateway:
            with _log_push_error():
                batch.push_summary(summary, pushgateway)
        raise SkinrayError(summary.failure)
    if pushgateway:
        batch.push_summary(summary, pushgateway)


@contextmanager
def _show_progress() -> Iterator[Callable[[int, int], None]]:
    """Show a progress bar on a terminal, and yield the callback that sets its completed and total counts."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as display:
        task_id = display.add_task("Scoring", total=None)
        yield lambda completed, total: display.update(task_id, completed=completed, total=total)


@contextmanager
def _log_push_error() -> Iterator[None]:
    """Log a failed push instead of raising it, so that it does not replace the run's own error."""
    try:
        yield
    except SkinrayError as error:
        logger.warning("%s", error)
