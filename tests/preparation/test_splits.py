from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skinray.errors import InputError
from skinray.preparation.groups import find_groups
from skinray.preparation.leakage import assign_splits
from skinray.preparation.splits import Fold, draw_fold_split, draw_random_split


def make_samples(rows: list[dict]) -> pa.Table:
    text_columns = ("id", "label", "sha256", "public_id", "_group", "_patient", "_lesion", "_split")
    schema = [*((name, pa.string()) for name in text_columns), ("_line", pa.int32())]
    schema += [("phash", pa.binary()), ("phash_centre", pa.binary())]
    rows = [{"id": f"i{number}", "label": "x", **row} for number, row in enumerate(rows)]
    return pa.Table.from_pylist(rows, pa.schema(schema))


def make_optional_id_strategy(prefix: str) -> st.SearchStrategy:
    return st.none() | st.integers(0, 25).map(lambda number: f"{prefix}{number}")


@st.composite
def draw_row(draw):
    row = {
        "label": draw(st.sampled_from("abc")),
        "sha256": draw(make_optional_id_strategy("s")),
        "_patient": draw(make_optional_id_strategy("p")),
    }
    # A lesion belongs to one patient, though not every row says which.
    if lesion := draw(make_optional_id_strategy("")):
        row |= {"_lesion": lesion, "_patient": row["_patient"] and f"p{int(lesion) // 2}"}
    return row


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(draw_row(), min_size=1, max_size=40), st.integers(0, 99), st.booleans())
def test_assign_splits_keeps_each_patient_lesion_and_image_in_one_split(rows, seed, use_folds):
    table = make_samples(rows)
    assignment = assign_splits(table, False, seed, None)
    if use_folds and len(set(assignment.groups)) >= 3:
        assignment = assign_splits(table, False, seed, Fold(seed % 3, 3))
    for values in (assignment.groups, *(table[name].to_pylist() for name in ("_patient", "_lesion", "sha256"))):
        value_splits = {(value, split) for value, split in zip(values, assignment.splits, strict=True) if value}
        assert len(value_splits) == len(set(values) - {None})


def make_population(group_count: int = 1500) -> tuple[list[str], list[str]]:
    rng = np.random.default_rng(0)
    sizes = rng.geometric(0.5, group_count)
    labels = rng.choice(list("abcd"), group_count, p=[0.7, 0.2, 0.07, 0.03])
    return np.repeat(np.arange(group_count).astype(str), sizes).tolist(), np.repeat(labels, sizes).tolist()


def test_random_split_divides_every_class_70_15_15():
    groups, labels = make_population()
    counts = Counter(zip(labels, draw_random_split(groups, labels, 0), strict=True))
    for label, total in Counter(labels).items():
        for split, fraction in {"train": 0.7, "val": 0.15, "test": 0.15}.items():
            assert counts[label, split] == pytest.approx(fraction * total, abs=5)


def test_random_split_depends_on_the_seed_and_not_on_row_order():
    groups, labels = make_population(200)
    assert draw_random_split(groups[::-1], labels[::-1], 1)[::-1] == draw_random_split(groups, labels, 1)
    assert draw_random_split(groups, labels, 1) != draw_random_split(groups, labels, 2)


def test_random_split_spreads_three_groups_and_assigns_a_single_one_to_train():
    splits = draw_random_split(list("abcd"), list("xxxy"), 0)
    assert sorted(splits[:3]) == ["test", "train", "val"]
    assert splits[3] == "train"


def test_fold_split_tests_each_image_exactly_once():
    groups, labels = make_population(200)
    folds = np.array([draw_fold_split(groups, labels, 0, Fold(index, 5)) for index in range(5)])
    assert ((folds == "test").sum(axis=0) == 1).all()
    assert (folds == "test").mean(axis=1) == pytest.approx([0.2] * 5, abs=0.03)
    assert (folds == "val").any(axis=1).all()


def test_find_groups_ignores_lesion_ids_that_restart_for_each_patient():
    table = make_samples([{"_patient": "A", "_lesion": "1"}, {"_patient": "B", "_lesion": "1"}, {"_patient": "1"}, {}])
    assert find_groups(table) == ["A", "B", "1", "i3"]


def test_find_groups_merges_spellings_of_one_id():
    assert len(set(find_groups(make_samples([{"_group": name} for name in ("007", "7", "7.0", "P 1", "p1")])))) == 2


LEAKING_ROWS = [{"_patient": "P", "_split": "train", "_line": 2}, {"_patient": "P", "_split": "test", "_line": 3}]


def test_assign_splits_refuses_a_leak_unless_the_split_is_official():
    with pytest.raises(InputError, match=r"P: train has i0 \(row 2\); test has i1 \(row 3\)"):
        assign_splits(make_samples(LEAKING_ROWS), False, 0, None)
    assignment = assign_splits(make_samples(LEAKING_ROWS), True, 0, None)
    assert assignment.splits == ["train", "test"]
    assert assignment.leaks == [{"i0": "train", "i1": "test"}]


def test_assign_splits_takes_a_missing_val_split_from_train():
    splits = assign_splits(make_samples([{"_split": "train"}] * 17 + [{"_split": "test"}] * 3), False, 0, None).splits
    assert Counter(splits[:17]) == {"train": 14, "val": 3}
    assert splits[17:] == ["test"] * 3
