"""`skinray prepare`"""

import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from skinray.errors import InputError

if TYPE_CHECKING:
    from skinray.datasets import ClassMalignancy, Dataset


def _build_column_option(help: str) -> Any:
    return typer.Option(metavar="NAME", help=help, rich_help_panel="For --format csv")


def prepare(
    source: Annotated[str, typer.Argument(help="The directory, or for csv the table. A path or an s3:// URI.")],
    format: Annotated[str, typer.Option(help="ham10000, isic, pad-ufes-20, derm7pt, ph2, skincon, csv or folders.")],
    out: Annotated[str, typer.Option(metavar="DATASET", help="A new or empty directory, or a dataset to replace.")],
    seed: Annotated[int, typer.Option(help="Determines the split.")] = 0,
    masks: Annotated[str | None, typer.Option(metavar="DIR", help="Lesion masks, named after the images.")] = None,
    images: Annotated[str | None, typer.Option(metavar="DIR", help="The images, if not beside the table.")] = None,
    malignant: Annotated[
        list[str] | None, typer.Option(metavar="CLASS", help="Treat this class as malignant. Repeatable.")
    ] = None,
    benign: Annotated[
        list[str] | None, typer.Option(metavar="CLASS", help="Treat this class as benign. Repeatable.")
    ] = None,
    folds: Annotated[int | None, typer.Option(metavar="K", help="Grouped k-fold; goes with --fold.")] = None,
    fold: Annotated[int | None, typer.Option(metavar="I", help="The fold to test on, from 0 to K-1.")] = None,
    resplit: Annotated[bool, typer.Option("--resplit", help="Discard the source's own split.")] = False,
    max_side: Annotated[int | None, typer.Option(help="Images are halved to below this. Default: 448.")] = None,
    image_column: Annotated[str | None, _build_column_option(help="Default: image.")] = None,
    label_column: Annotated[
        list[str] | None, _build_column_option(help="Default: label. Repeat it for one-hot columns.")
    ] = None,
    group_column: Annotated[str | None, _build_column_option(help="Default: group, patient_id and lesion_id.")] = None,
    split_column: Annotated[str | None, _build_column_option(help="Default: split.")] = None,
    concept_column: Annotated[
        list[str] | None, _build_column_option(help="A concept besides concept:NAME. Repeatable.")
    ] = None,
    sheet: Annotated[str | None, _build_column_option(help="The workbook's sheet, if several hold labels.")] = None,
) -> None:
    """Turn labelled images into a dataset, with no patient, lesion or duplicate in two splits."""
    from skinray import preparation
    from skinray.images import DEFAULT_MAX_SIDE

    if (folds is None) != (fold is None):
        raise InputError("--folds and --fold go together, as in --folds 5 --fold 0")
    columns = preparation.ColumnOptions(
        image_column, tuple(label_column or ()), group_column, split_column, tuple(concept_column or ()), sheet
    )
    with _show_progress() as on_progress:
        dataset = preparation.prepare(
            source,
            format,
            out,
            seed,
            masks,
            images=images,
            columns=columns,
            malignant=malignant or (),
            benign=benign or (),
            fold=None if folds is None or fold is None else preparation.Fold(fold, folds),
            resplit=resplit,
            max_side=DEFAULT_MAX_SIDE if max_side is None else max_side,
            on_progress=on_progress,
        )
    print_summary(dataset)


@contextmanager
def _show_progress() -> Iterator[Callable[[str, int, int], None]]:
    """Yield a callback that draws one progress bar per stage on a terminal."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TaskID

    console = Console(stderr=True)
    progress = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console, transient=True)
    task_ids: dict[str, TaskID] = {}

    def update_progress(stage: str, completed: int, total: int) -> None:
        if stage not in task_ids:
            task_ids[stage] = progress.add_task(stage, total=total)
            if console.is_terminal:
                progress.start()
        progress.update(task_ids[stage], completed=completed)

    try:
        yield update_progress
    finally:
        if progress.live.is_started:
            progress.stop()


def print_summary(dataset: "Dataset") -> None:
    """Print the image counts of `dataset`, what was dropped, and the malignancy of its classes."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    from skinray import storage
    from skinray.datasets import REPORT_FILE, SPLITS
    from skinray.preparation import format_truncated_list

    summary = dataset.summary
    report = dataset.read_quality_report()
    # Class and file names are user input, and must not be interpreted as markup.
    console = Console(markup=False, emoji=False, highlight=False)
    table = Table(Column("class", overflow="fold"), box=box.SIMPLE_HEAD)
    for heading in (*SPLITS, "all"):
        table.add_column(heading, justify="right", no_wrap=True)
    for name in summary.classes:
        counts = [summary.counts[split][name] for split in SPLITS]
        display_name = name if summary.titles[name] == name else f"{name} ({summary.titles[name]})"
        table.add_row(display_name, *(f"{count:,}" for count in (*counts, sum(counts))))
    table.add_row("all", *(f"{dataset.count_rows(split):,}" for split in (*SPLITS, None)), style="bold")
    console.print(table)

    lines = [f"Dropped {len(ids):,}, {reason}: {format_truncated_list(ids)}" for reason, ids in report.dropped.items()]
    lines = [*(lines or ["Dropped nothing."]), *summary.notes]
    if report.dropped or report.duplicates or report.leaks:
        lines.append(
            f"Every dropped, duplicated or leaking image is listed in {storage.join(dataset.uri, REPORT_FILE)}"
        )
    lines += _format_malignancy(summary.malignancy)
    if summary.concepts:
        lines.append(f"Concepts ({len(summary.concepts)}): {', '.join(summary.concepts)}")
    noun = "synthetic images" if summary.synthetic else "images"
    lines.append(f"Wrote {dataset.count_rows():,} {noun} to {dataset.uri} (dataset {summary.id})")
    console.print("\n".join(lines), soft_wrap=True)


def _format_malignancy(malignancy: "ClassMalignancy") -> list[str]:
    def join_names(names: list[str]) -> str:
        return ("; " if any("," in name for name in names) else ", ").join(names) or "none"

    lines = [f"Malignant: {join_names(malignancy.malignant)}", f"Benign: {join_names(malignancy.benign)}"]
    if malignancy.unknown:
        example = shlex.quote(malignancy.unknown[0])
        lines.append(
            f"Unknown malignancy: {join_names(malignancy.unknown)}. These are never counted as benign. "
            f"To settle one, prepare again with --malignant {example} or --benign {example}"
        )
    return lines
