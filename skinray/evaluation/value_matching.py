"""Recognises images by their evidence values, which is all that a version 1 bundle stores of its validation images."""

import numpy as np
import scipy
from numpy.typing import NDArray

# Distances are in whitened space, relative to the spread of the known values.
_MAX_SAME_MODE_DISTANCE = 1e-4
_MAX_OTHER_MODE_DISTANCE = 0.2
_MIN_RELATIVE_SINGULAR_VALUE = 0.02  # weaker directions would amplify rounding noise
_STRICT_FALSE_DISCOVERY_RATE = 0.001
_LENIENT_FALSE_DISCOVERY_RATE = 0.05
# Among unrelated images, this many discoveries at the lenient rate occur less than once in 1,000 evaluations.
_MIN_LENIENT_MATCHES = 3


def match_evidence_values(values: NDArray[np.floating], known_values: NDArray[np.floating]) -> NDArray[np.bool_]:
    """Return which rows of `values` are rows of `known_values`, up to rounding.

    For an unrelated row, the ratio of the distances to its two nearest known rows, raised to their intrinsic
    dimension, is uniformly distributed (the TwoNN estimator). That is the row's p-value. The false discovery rate is
    strict, unless no row matches exactly and several match approximately, as in another execution mode.
    """
    known_values = np.unique(known_values[np.isfinite(known_values).all(1)], axis=0)
    if len(known_values) < 3:
        return np.asarray(np.isclose(values[:, None], known_values, rtol=_MAX_SAME_MODE_DISTANCE).all(2).any(1))
    whitening = _compute_whitening(known_values)
    tree = scipy.spatial.KDTree(known_values @ whitening)
    _, first_distances, second_distances = tree.query(tree.data, k=3)[0].T
    dimension = 1 / np.clip(np.log(second_distances / first_distances).mean(), 1 / tree.m, 1)

    is_finite = np.isfinite(values).all(1)
    distances, next_distances = tree.query(np.where(is_finite[:, None], values, 0) @ whitening, k=2)[0].T
    is_candidate = is_finite & (distances <= _MAX_OTHER_MODE_DISTANCE)
    q_values = scipy.stats.false_discovery_control(np.where(is_candidate, (distances / next_distances) ** dimension, 1))
    strict_matches: NDArray[np.bool_] = q_values <= _STRICT_FALSE_DISCOVERY_RATE
    lenient_matches: NDArray[np.bool_] = q_values <= _LENIENT_FALSE_DISCOVERY_RATE
    exact_count = (distances[lenient_matches] <= _MAX_SAME_MODE_DISTANCE).sum()
    is_same_mode = 2 * exact_count > lenient_matches.sum()
    return strict_matches if is_same_mode or lenient_matches.sum() < _MIN_LENIENT_MATCHES else lenient_matches


def _compute_whitening(values: NDArray[np.floating]) -> NDArray[np.floating]:
    """Return the matrix that gives the principal components of `values` equal variances, which sum to 1."""
    _, singular_values, components = np.linalg.svd(values - values.mean(0, dtype=float), full_matrices=False)
    is_kept = singular_values >= _MIN_RELATIVE_SINGULAR_VALUE * singular_values[0]
    return np.asarray(components[is_kept].T / singular_values[is_kept] * np.sqrt(len(values) / is_kept.sum()))
