from importlib import resources

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skinray.config import load_recipe, parse_overrides
from skinray.errors import InputError

VALID_RECIPE = "extends: causalproto\nseed: 3\ntrain:\n  epochs: 7\n  learning_rate: 1e-4\n"


def load_recipe_content(tmp_path, content):
    path = tmp_path / "recipe.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_recipe(str(path))


def test_load_recipe_loads_every_shipped_recipe():
    names = [
        file.name.removesuffix(".yaml") for file in resources.files("skinray").joinpath("configs/recipes").iterdir()
    ]
    assert {"causalproto", "causalproto-paper", "mica", "mica-paper", "blackbox"} <= set(names)
    assert all(name.startswith(load_recipe(name).model.kind) for name in names)


@pytest.mark.parametrize(
    "content",
    [
        VALID_RECIPE,
        VALID_RECIPE.encode("utf-8-sig"),
        VALID_RECIPE.encode("utf-16"),
        VALID_RECIPE.replace("\n", "\r\n"),
        VALID_RECIPE.replace("\n", "\n\n"),
        VALID_RECIPE.upper(),
        "# My recipe\n" + VALID_RECIPE,
        "extends: causalproto\nseed: 3\ntrain.epochs: 7\ntrain.learning_rate: 0.0001\n",
    ],
)
def test_load_recipe_accepts_common_encodings_and_layouts(tmp_path, content):
    overrides = parse_overrides(["seed=3", "train.epochs=7", "Train.Learning_Rate=1e-4"])
    assert load_recipe_content(tmp_path, content) == load_recipe("causalproto", overrides)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("My recipe\n" + VALID_RECIPE, "line 2"),
        (VALID_RECIPE + "Seed: 4\n", "`seed` is given twice"),
        (VALID_RECIPE + "train.epochs: 4\n", "`train.epochs` is given twice"),
        (VALID_RECIPE.replace("epochs", "epcohs"), "nearest valid key is `train.epochs`"),
        (VALID_RECIPE.replace("seed", "backbone"), "nearest valid key is `model.backbone`"),
        (VALID_RECIPE.replace("1e-4", "0,0001"), "`train.learning_rate` is '0,0001'"),
        (VALID_RECIPE.replace("7", "-7"), "`train.epochs` is -7"),
        (VALID_RECIPE.replace("causalproto", "causal"), "neither a file nor a shipped recipe"),
        (VALID_RECIPE + "model: {mirrors: 2}", "needs a `stage2` section"),
        (VALID_RECIPE + "augment: 3", "`augment` is a section"),
        ("seed: 1", "needs `extends"),
        ("", "is not a recipe"),
        ("a: &a [1]\nb: *a", "aliases"),
        ("a: " + "[" * 5000, "not valid YAML"),
        ("#" * 200_000, "larger than"),
    ],
    ids=lambda value: value[-25:],
)
def test_load_recipe_names_the_cause_of_an_error(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        load_recipe_content(tmp_path, content)


@given(
    st.sampled_from(["seed", "model", "model.kind", "train.select", "stage2.epochs", "cache"]) | st.text(), st.text()
)
def test_load_recipe_with_any_override_succeeds_or_raises_input_error(key, value):
    try:
        assert load_recipe("causalproto", parse_overrides([f"{key}={value}"])).model.kind == "causalproto"
    except InputError as error:
        assert str(error)
