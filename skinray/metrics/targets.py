"""Converting a dataset's labels to a model's class indices and concept targets."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import torch

from skinray.datasets import Dataset, get_concept_column
from skinray.models import UNLABELLED, LabelSpace, Targets


def build_targets(table: pa.Table, class_indices: Mapping[str, int], concepts: Sequence[str]) -> Targets:
    """Return the targets of the rows of `table`.

    A label that `class_indices` lacks becomes UNLABELLED, and one of `concepts` that has no column becomes NaN.
    """
    concept_targets = np.full((table.num_rows, len(concepts)), np.nan, dtype=np.float32)
    for index, column in enumerate(map(get_concept_column, concepts)):
        if column in table.column_names:
            concept_targets[:, index] = table[column].cast(pa.float32()).to_numpy()
    labels = [class_indices.get(label, UNLABELLED) for label in table["label"].to_pylist()]
    return Targets(torch.tensor(labels, dtype=torch.long), torch.from_numpy(concept_targets))


def read_split_targets(dataset: Dataset, split: str, label_space: LabelSpace) -> Targets:
    """Return the targets of `split`. `label_space` must have been built from `dataset`."""
    table = dataset.read_table(split, ["label", *map(get_concept_column, label_space.concepts)])
    class_indices = {name: index for index, name in enumerate(label_space.classes)}
    return build_targets(table, class_indices, label_space.concepts)
