"""Explainable skin-lesion models, trained and scored on Ray."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from datetime import date

    import pandas

    from skinray.inference import Scorer
    from skinray.storage import Uri


def load(model: "Uri", device: str | None = None) -> "Scorer":
    """Return a scorer for the bundle or run `model`, on `device` or else on a usable GPU or the CPU.

    It runs in this process, starts no Ray, and changes no setting of the process.
    """
    from skinray.inference import Scorer

    return Scorer(model, device)


def read_results(
    results: "Uri", columns: Sequence[str] | None = None, model: "Uri | None" = None, since: "date | str | None" = None
) -> "pandas.DataFrame":
    """Return the current row of each image and model in the RESULTS directory `results`.

    Args:
        results: A local path or an s3:// URI.
        columns: The columns to read. The default is all.
        model: Keep only the rows of this model, given by its id or location.
        since: Keep only the rows scored at or after this date or time, which is in UTC if it has no time zone.
    """
    from skinray.results import read_results

    return read_results(results, columns=columns, model=model, since=since)
