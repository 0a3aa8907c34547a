"""Selects the cases of a review queue from a stream of result rows, in constant memory."""

import math
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from skinray.rendering import ModelView

SELECTOR_COLUMNS = ["uri", "model_id", "scored_at", "status", "diagnosis", "probabilities"]

_SORT_KEYS = {
    "ok": [("priority", "descending"), ("tie_breaker", "descending"), ("uri", "ascending")],
    "abstained": [("scored_at", "descending"), ("uri", "ascending")],
    "error": [("scored_at", "descending"), ("uri", "ascending")],
}
_DIAGNOSES_PER_UNDIAGNOSED_CASE = 4


class CaseSelector:
    """Counts one model's rows, and keeps the top `max_diagnoses` diagnoses and the newest abstentions and errors.

    `describe_classes` returns the model's view given its class names, which only a diagnosed row reveals if the model
    itself cannot be found.
    """

    def __init__(self, max_diagnoses: int, describe_classes: Callable[[list[str]], ModelView]) -> None:
        self.model = describe_classes([])
        self.status_counts = dict.fromkeys(_SORT_KEYS, 0)
        self.diagnosis_counts: Counter[str] = Counter()
        self.last_scored_at = datetime.min.replace(tzinfo=UTC)
        self._describe_classes = describe_classes
        self._max_diagnoses = max_diagnoses
        self._top_rows: dict[str, pa.Table] = {}

    def add_rows(self, rows: pa.Table) -> None:
        """Count and rank `rows`, a non-empty table with SELECTOR_COLUMNS."""
        self.last_scored_at = max(self.last_scored_at, pc.max(rows["scored_at"]).as_py())
        for status, sort_keys in _SORT_KEYS.items():
            matching_rows = rows.filter(pc.equal(rows["status"], status))
            if not len(matching_rows):
                continue
            self.status_counts[status] += len(matching_rows)
            if status == "ok":
                candidates = self._add_diagnoses(matching_rows)
                max_count = self._max_diagnoses
            else:
                candidates = matching_rows.select(["uri", "scored_at"])
                max_count = math.ceil(self._max_diagnoses / _DIAGNOSES_PER_UNDIAGNOSED_CASE)
            if status in self._top_rows:
                candidates = pa.concat_tables([self._top_rows[status], candidates])
            self._top_rows[status] = candidates.take(pc.sort_indices(candidates, sort_keys)[:max_count])

    def get_selected_uris(self) -> list[str]:
        """Return the `uri` of each selected row. Those of one status are in display order."""
        return [uri for rows in self._top_rows.values() for uri in rows["uri"].to_pylist()]

    def describe_diagnosis_order(self) -> str:
        """Return a phrase for the diagnoses that are ranked first."""
        if self._ranks_by_confidence():
            return "the least certain"
        if self.model.unknown_classes and self._has_benign_class():
            return "the least likely benign"
        return "the most likely malignant"

    def _has_benign_class(self) -> bool:
        return len(self.model.maybe_malignant_classes) < len(self.model.titles)

    def _ranks_by_confidence(self) -> bool:
        """Return whether all classes have the same malignancy, which then cannot order the cases."""
        class_groups = [self._has_benign_class(), bool(self.model.malignant_classes), bool(self.model.unknown_classes)]
        return sum(class_groups) <= 1

    def _add_diagnoses(self, rows: pa.Table) -> pa.Table:
        """Count the diagnoses of `rows`, and return each row's `uri` with its sort keys."""
        for item in pc.value_counts(rows["diagnosis"]).to_pylist():
            self.diagnosis_counts[item["values"]] += item["counts"]
        probabilities = rows["probabilities"].combine_chunks()
        if not self.model.titles:
            self.model = self._describe_classes([name for name, _ in probabilities[0].as_py()])
        matrix = _build_probability_matrix(probabilities, list(self.model.titles))

        def sum_classes(names: list[str]) -> np.ndarray:
            total: np.ndarray = matrix[:, [name in names for name in self.model.titles]].sum(axis=1)
            return total

        tie_breaker = sum_classes(list(self.model.malignant_classes))
        if self._ranks_by_confidence():
            priority = -matrix.max(axis=1)
        elif self._has_benign_class():
            priority = sum_classes(self.model.maybe_malignant_classes)
        else:
            priority = np.ones(len(rows))  # exact, where summing all classes would order the rows by rounding error
        return pa.table({"uri": rows["uri"], "priority": priority, "tie_breaker": tie_breaker})


def _build_probability_matrix(probabilities: pa.MapArray, classes: list[str]) -> np.ndarray:
    """Return the maps in `probabilities` as an array [rows, classes], with 0 where a row lacks a class."""
    columns = [pc.map_lookup(probabilities, name, "first").fill_null(0).to_numpy() for name in classes]
    return np.stack(columns, axis=1, dtype=np.float64)
