"""`skinray train`"""

from typing import TYPE_CHECKING, Annotated

import typer

from skinray.cli.options import Data, Overrides, format_metrics

if TYPE_CHECKING:
    from skinray.training import TrainingStatus


def train(
    recipe: Annotated[str, typer.Argument(help="A YAML file, or a shipped name: causalproto, mica, mica-best, ...")],
    data: Data,
    out: Annotated[str, typer.Option(metavar="RUN", help="A new directory, or an interrupted run to resume.")],
    workers: Annotated[int | None, typer.Option(min=1, help="Default: one per GPU, or one on the CPU.")] = None,
    overrides: Overrides = None,
) -> None:
    """Train a model. The same command resumes an interrupted run."""
    from skinray import storage, training
    from skinray.config import load_recipe, parse_overrides

    settings = load_recipe(recipe, parse_overrides(overrides or []))
    display = _StatusDisplay()
    with display.progress_bar:
        manifest = training.train(settings, data, out, workers, display.show_status)
    for note in manifest.notes:
        print(note)
    print(f"Validation: {format_metrics(manifest.metrics)}")
    origin = ", trained on synthetic lesions," if manifest.synthetic else ""
    print(f"Model {manifest.id}{origin} is in {storage.join(out, 'model')}")


class _StatusDisplay:
    """Prints a run's messages to stderr, under a progress bar if that is a terminal."""

    def __init__(self) -> None:
        from rich.console import Console
        from rich.progress import Progress

        self._console = Console(stderr=True, markup=False, highlight=False)
        self.progress_bar = Progress(console=self._console, transient=True, disable=not self._console.is_terminal)
        self._phase = "starting"
        self._task_id = self.progress_bar.add_task(self._phase, total=None)
        self._printed_lines: list[str] = []

    def show_status(self, status: "TrainingStatus") -> None:
        printed_count = len(self._printed_lines)
        has_restarted = status.lines[:printed_count] != self._printed_lines
        for line in status.lines[0 if has_restarted else printed_count :]:
            self._console.print(line, soft_wrap=True)
        self._printed_lines = status.lines
        if status.phase != self._phase:
            self._phase = status.phase
            self.progress_bar.reset(self._task_id, description=status.phase, total=1)
            if not self._console.is_terminal:
                self._console.print(f"Now: {status.phase}")
        self.progress_bar.update(self._task_id, completed=status.fraction)
