"""The submission file of the ISIC challenges."""

from collections.abc import Sequence

import pandas as pd

from skinray.datasets import find_same_class
from skinray.escaping import escape_spreadsheet_cell
from skinray.metrics import Probabilities

_CHALLENGE_COLUMNS = (
    ["MEL", "NV", "BCC", "AKIEC", "BKL", "DF", "VASC"],  # 2018
    ["MEL", "NV", "BCC", "AK", "BKL", "DF", "VASC", "SCC", "UNK"],  # 2019
)


def format_submission(image_ids: Sequence[str], classes: list[str], probabilities: Probabilities) -> bytes:
    """Return `probabilities` as CSV, with one row for each of `image_ids`.

    The columns are those of the first challenge that has all `classes`, or else `classes` themselves.
    """
    table = pd.DataFrame(probabilities, pd.Index(map(escape_spreadsheet_cell, image_ids), name="image"), classes)
    for columns in _CHALLENGE_COLUMNS:
        matches = [find_same_class(name, columns) for name in classes]
        if None not in matches and len(set(matches)) == len(matches):
            table = table.set_axis(matches, axis=1).reindex(columns=columns, fill_value=0.0)
            break
    text: str = table.rename(columns=escape_spreadsheet_cell).to_csv(float_format="%.8f")
    return text.encode()
