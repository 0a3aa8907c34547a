import os
import string
import subprocess
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.programs import SKINRAY

pytest_plugins = ["tests.support.s3"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.pop("RAY_ADDRESS", None)
# Test files run in parallel, and torch's idle threads would spin on the cores that the other worker needs.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"


@pytest.fixture(scope="session")
def cluster():
    from skinray.cluster import connect_to_cluster

    with connect_to_cluster():
        yield


@pytest.fixture(scope="session")
def shared_data():
    path = Path(__file__).parents[2] / "shared" / "data"
    if not path.is_dir():
        pytest.skip("the real images of ../shared/data are absent")
    return path


@pytest.fixture(scope="session")
def skinray_cli():
    def run_command(*arguments):
        command = [SKINRAY, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)

    return run_command


@pytest.fixture(scope="session")
def lesion_files(tmp_path_factory):
    from skinray.datasets import write_synthetic_source

    directory = tmp_path_factory.mktemp("lesions")
    write_synthetic_source(directory, 241, size=96)
    return directory


@pytest.fixture(scope="session")
def lesions(lesion_files, tmp_path_factory):
    """A dataset prepared without Ray. No split divides evenly between two workers and the batches."""
    from tests.support.sources import prepare_in_process

    return prepare_in_process(lesion_files, "synthetic", tmp_path_factory.mktemp("dataset"))


@pytest.fixture(scope="session")
def text_encoder(tmp_path_factory):
    """The directory of a one-layer BERT with random weights and a character-level vocabulary."""
    import torch
    from transformers import BertConfig, BertModel, BertTokenizer

    directory = tmp_path_factory.mktemp("bert")
    letters = string.ascii_lowercase
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}).save_pretrained(directory)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    BertModel(BertConfig(vocab_size=len(tokens), **sizes)).save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def feature_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="session")
def make_model(lesions, text_encoder, feature_cache, tmp_path_factory):
    """A function that trains a tiny recipe in this process, once per set of arguments, and returns the bundle."""
    from functools import cache

    from skinray.training import export_bundle
    from tests.support.recipes import build_tiny_recipe, build_trainer

    @cache
    def train_model(name, **overrides):
        recipe = build_tiny_recipe(name, text_encoder, **overrides)
        directory = tmp_path_factory.mktemp(name)
        export_bundle(build_trainer(recipe, lesions, feature_cache).fit().model, recipe, lesions, [], directory)
        return directory

    return train_model


@pytest.fixture(scope="session")
def causalproto_model(make_model):
    return make_model("causalproto")


@pytest.fixture(scope="session")
def mica_model(make_model):
    return make_model("mica")


def pytest_collection_modifyitems(items):
    """Mark the tests that use Ray or S3 through a fixture as slow."""
    for item in items:
        if {"cluster", "s3_server"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)
