import numpy as np
import pytest

from skinray.evaluation.value_matching import match_evidence_values


def match_random_values(dimension, noise, known_count=500):
    """Return the matches among 200 known rows plus `noise`, and among 800 unrelated rows."""
    generator = np.random.default_rng(0)
    known_values = generator.normal(size=(known_count, dimension))
    rounded_values = known_values[:200] + generator.normal(scale=noise, size=known_values[:200].shape)
    values = np.vstack([rounded_values, generator.normal(size=(800, dimension))])
    return np.split(match_evidence_values(values, known_values), [len(rounded_values)])


@pytest.mark.parametrize(("dimension", "known_count"), [(2, 500), (7, 500), (70, 500), (7, 2)])
def test_match_evidence_values_is_exact_in_the_same_execution_mode(dimension, known_count):
    known_matches, unrelated_matches = match_random_values(dimension, 1e-7, known_count)
    assert known_matches.all()
    assert not unrelated_matches.any()


@pytest.mark.parametrize("dimension", [4, 12, 70])
def test_match_evidence_values_tolerates_the_rounding_of_bfloat16(dimension):
    known_matches, unrelated_matches = match_random_values(dimension, 0.02)
    assert known_matches.mean() >= 0.95
    assert unrelated_matches.mean() <= 0.02


@pytest.mark.parametrize("dimension", [1, 3, 70])
def test_match_evidence_values_matches_nothing_among_unrelated_rows(dimension):
    values, known_values = np.random.default_rng(0).normal(size=(2, 500, dimension))
    values[0] = np.nan
    assert not match_evidence_values(values, known_values).any()
