"""Selects the classes and concepts that a dataset has enough training images of."""

from skinray.config import Recipe
from skinray.datasets import Dataset, get_concept_column
from skinray.errors import InputError
from skinray.models import LabelSpace, get_min_concept_positives


def build_label_space(recipe: Recipe, dataset: Dataset) -> tuple[LabelSpace, list[str]]:
    """Return the label space of `recipe` on `dataset`, and notes on what it omits. An unusable dataset is an error."""
    summary = dataset.summary
    train_counts = summary.counts.get("train", {})
    classes = [name for name in summary.classes if train_counts.get(name)]
    if len(classes) < 2:
        raise InputError(f"{dataset.uri} has training images of {len(classes)} classes, and a model needs at least 2")
    if not any(summary.counts.get("val", {}).get(name) for name in classes):
        raise InputError(f"{dataset.uri} has no validation images, which training needs to choose its best epoch")
    notes = [f"Class {name} is left out: it has no training image." for name in summary.classes if name not in classes]
    if 2 * recipe.model.image_size > summary.max_side:
        notes.append(
            f"The dataset may keep less detail of large images than model.image_size {recipe.model.image_size} sees"
            f" when scoring. Prepare it with --max-side {2 * recipe.model.image_size} to train on the same pixels."
        )
    concepts: list[str] = []
    min_positives = get_min_concept_positives(recipe.model)
    if min_positives is not None:
        concepts, concept_notes = _select_concepts(dataset, min_positives)
        notes += concept_notes
    titles = [summary.titles.get(name, name) for name in classes]
    return LabelSpace(classes, titles, [train_counts[name] for name in classes], concepts), notes


def _select_concepts(dataset: Dataset, min_count: int) -> tuple[list[str], list[str]]:
    """Return the concepts with `min_count` positive and negative training images, and a note on each other one."""
    names = dataset.summary.concepts
    columns = dataset.read_table("train", [get_concept_column(name) for name in names]).columns if names else []
    selected = []
    notes = []
    for name, column in zip(names, columns, strict=True):
        labels = column.to_pylist()
        positive_count = labels.count(True)
        negative_count = labels.count(False)
        if min(positive_count, negative_count) >= min_count:
            selected.append(name)
        else:
            notes.append(
                f"Concept {name} is dropped: {positive_count} training images show it and {negative_count} don't,"
                f" where model.min_positives asks for {min_count} of each."
            )
    if not selected:
        problem = f"no concept with {min_count} positive and {min_count} negative training images"
        raise InputError(
            f"{dataset.uri} has {problem if names else 'no concept labels'}, which MICA learns from."
            " CausalProto needs none: `skinray train causalproto`"
        )
    return selected, notes
