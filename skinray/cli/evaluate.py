"""`skinray evaluate`"""

from typing import TYPE_CHECKING, Annotated

import typer

from skinray.cli.options import Data, Model, Split, format_metrics

if TYPE_CHECKING:
    from skinray.evaluation import OverlapCounts


def evaluate(
    model: Model,
    data: Data,
    out: Annotated[
        str, typer.Option(metavar="DIR", help="The directory for metrics.json, predictions.parquet and submission.csv.")
    ],
    split: Split = "test",
) -> None:
    """Measure a model on labelled images that it has not seen."""
    from skinray import storage
    from skinray.devices import configure_malloc
    from skinray.evaluation import METRICS_FILE, PREDICTIONS_FILE, SUBMISSION_FILE, evaluate_model

    configure_malloc()
    metrics = evaluate_model(model, data, out, split)
    print_overlap(metrics)
    for name, count in metrics["left_out_unmatched"].items():
        print(f"Left out {count:,} images of class {name}, which matches none of the model's.")
    print(f"{split.capitalize()}{' (synthetic lesions)' if metrics['synthetic'] else ''}: {format_metrics(metrics)}")
    if metrics["abstained"]:
        print(f"It would abstain on {metrics['abstained']:.1%} of them. Those count by their most probable class.")
    print(f"Wrote {METRICS_FILE}, {PREDICTIONS_FILE} and {SUBMISSION_FILE} to {storage.normalize_uri(out)}")


def print_overlap(counts: "OverlapCounts") -> None:
    """Print one line for each of `counts` that is not 0."""
    if count := counts["left_out_trained_on"]:
        print(f"Left out {count:,} images that the model was trained on.")
    if count := counts["left_out_validation"]:
        print(f"Left out {count:,} images that the model was validated on.")
    if count := counts["left_out_same_group"]:
        print(f"Left out {count:,} other images of the model's training or validation patients and lesions.")
    if count := counts["kept_with_coinciding_id"]:
        print(
            f"Kept {count:,} images whose patient, lesion or group id also occurs in the model's training data, because"
            " the two datasets appear unrelated. If the ids do name the same patients, remove those images."
        )
