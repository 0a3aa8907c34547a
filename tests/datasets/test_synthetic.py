from collections import Counter

import numpy as np
import pytest

from skinray.datasets import ARTEFACTS, draw_lesion
from tests.support.images import make_image


def test_draw_lesion_is_determined_by_its_seed():
    np.testing.assert_array_equal(draw_lesion(1, 64).image, draw_lesion(1, 64).image)
    assert (draw_lesion(1, 64).image != draw_lesion(2, 64).image).any()


def test_draw_lesion_puts_large_separate_concepts_inside_the_lesion():
    lesions = [draw_lesion(seed, 64) for seed in range(200)]
    for lesion in lesions:
        assert set(lesion.concept_masks) == {name for name, is_present in lesion.concepts.items() if is_present}
        assert np.all(sum(lesion.concept_masks.values()) <= lesion.mask)
        assert all(mask.any(axis=0).mean() >= 1 / 6 for mask in lesion.concept_masks.values())
    counts = Counter(lesion.label for lesion in lesions)
    assert min(counts[name] for name in ("basal cell carcinoma", "melanoma", "nevus")) >= 40


@pytest.mark.parametrize("name", ARTEFACTS)
def test_artefact_returns_a_changed_copy(name):
    image = np.asarray(make_image(0))
    changed = ARTEFACTS[name](image, np.random.default_rng(0))
    assert (changed.shape, changed.dtype) == (image.shape, np.uint8)
    assert (changed != image).any()
    assert (image == np.asarray(make_image(0))).all()
