from dataclasses import replace

import pytest

from skinray.errors import InputError
from skinray.training import build_label_space
from tests.support.recipes import build_tiny_recipe


def test_build_label_space_drops_a_rare_concept(lesions):
    label_space, notes = build_label_space(build_tiny_recipe("mica", model__min_positives=55), lesions)
    assert "irregular streaks" not in label_space.concepts
    assert "branching vessels" in label_space.concepts
    assert any("irregular streaks is dropped" in note for note in notes)


def test_build_label_space_suggests_causalproto_without_concepts(lesions):
    dataset = replace(lesions, summary=lesions.summary.model_copy(update={"concepts": []}))
    with pytest.raises(InputError, match=r"no concept labels.*skinray train causalproto"):
        build_label_space(build_tiny_recipe("mica"), dataset)
