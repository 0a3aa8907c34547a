"""The `skinray` command. Each command is a thin function that delays its heavy imports until it runs."""

import errno
import functools
import inspect
import io
import logging
import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from skinray.cli.audit import audit
from skinray.cli.demo import demo
from skinray.cli.edit import edit
from skinray.cli.evaluate import evaluate
from skinray.cli.log_config import configure_logging
from skinray.cli.prepare import prepare
from skinray.cli.report import report
from skinray.cli.score import score
from skinray.cli.serve import serve
from skinray.cli.train import train
from skinray.cli.tune import tune
from skinray.errors import SkinrayError, WorkerError
from skinray.escaping import mask_password

logger = logging.getLogger(__name__)

_Verbose = Annotated[bool, typer.Option("--verbose", help="Log details, tracebacks and worker output to stderr.")]


def _add_verbose_option(command: Callable[..., None]) -> Callable[..., None]:
    """Return `command` with one more option, `--verbose`, which configures logging and is not passed on."""

    @functools.wraps(command)
    def run_command(*, verbose: bool, **options: object) -> None:
        configure_logging(verbose)
        command(**options)

    # Typer reads a command's options from its signature and annotations.
    signature = inspect.signature(command)
    parameter = inspect.Parameter("verbose", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=_Verbose)
    run_command.__signature__ = signature.replace(  # type: ignore[attr-defined]
        parameters=[*signature.parameters.values(), parameter]
    )
    run_command.__annotations__ = command.__annotations__ | {"verbose": _Verbose}
    return run_command


app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (demo, prepare, train, tune, evaluate, audit, edit, score, serve, report):
    app.command()(_add_verbose_option(command))


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"skinray {version('skinray')}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Train explainable skin-lesion models and score image archives with them."""


def main(arguments: list[str] | None = None) -> None:
    """Run the command in `arguments` (default: `sys.argv`) and exit. An expected error is printed as one message."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal's encoding may lack a class name's characters
    try:
        app(arguments)
    except (SkinrayError, OSError) as error:
        logger.debug("The command failed", exc_info=True)
        print(f"skinray: {mask_password(_report_error(error))}", file=sys.stderr)
        sys.exit(error.exit_status if isinstance(error, SkinrayError) else 1)


def _report_error(error: SkinrayError | OSError) -> str:
    """Return the message for `error`. Log a worker's traceback, unless the cause is a full disk."""
    traceback = error.worker_traceback if isinstance(error, WorkerError) else ""
    # Ray and pyarrow keep the text of an OSError, but not always its errno.
    for line in reversed(f"{traceback}\n{error}".splitlines()):
        if os.strerror(errno.ENOSPC) in line or os.strerror(errno.EDQUOT) in line:
            return f"the disk is full ({line.strip()}): free some space, then run the same command again"
    if traceback:
        logger.error("%s", traceback)
    return str(error)
