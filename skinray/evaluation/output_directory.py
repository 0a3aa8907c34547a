"""The output directories of `evaluate` and `audit`. The two commands may use the same directory."""

from functools import partial

from skinray import storage
from skinray.errors import InputError

METRICS_FILE = "metrics.json"
PREDICTIONS_FILE = "predictions.parquet"
SUBMISSION_FILE = "submission.csv"
AUDIT_FILE = "audit.json"
DICTIONARY_DIRECTORY = "dictionary"

# For each report file, keys that skinray has always written and that another program's file would lack.
_REPORT_KEYS = {
    METRICS_FILE: {"model_id", "dataset_id", "left_out_trained_on"},
    AUDIT_FILE: {"model_id", "dataset_id", "deletion"},
}


def _has_report(uri: str, report_name: str) -> bool:
    """Return whether the directory `uri` holds a file `report_name` that skinray wrote."""
    try:
        report = storage.read_json(storage.join(uri, report_name))
    except (FileNotFoundError, InputError):
        return False
    return isinstance(report, dict) and report.keys() >= _REPORT_KEYS[report_name]


def _is_own_output(own_report: str, other_report: str, output_names: set[str], uri: str, names: list[str]) -> bool:
    """Return whether a command may write `output_names` to the directory `uri`, which holds `names` and no marker.

    It may if the directory holds its `own_report`, as one from before markers existed does, or if it holds the
    `other_report` and nothing would be overwritten.
    """
    return _has_report(uri, own_report) or (output_names.isdisjoint(names) and _has_report(uri, other_report))


EVALUATION_OUTPUT = storage.OutputKind(
    "evaluation",
    "_evaluation.json",
    partial(_is_own_output, METRICS_FILE, AUDIT_FILE, {METRICS_FILE, PREDICTIONS_FILE, SUBMISSION_FILE}),
)
AUDIT_OUTPUT = storage.OutputKind(
    "audit", "_audit.json", partial(_is_own_output, AUDIT_FILE, METRICS_FILE, {AUDIT_FILE, DICTIONARY_DIRECTORY})
)
