import pytest

from skinray.batch import job
from skinray.batch.file_scorer import FileScorer


@pytest.fixture
def in_process(monkeypatch):
    """Score without Ray, even if another test has started a cluster."""
    monkeypatch.setattr(job, "has_cluster_address", lambda: False)


@pytest.fixture(scope="module")
def file_scorers():
    """The `FileScorer` of each model id."""
    scorers = {}
    yield scorers
    for scorer in reversed(scorers.values()):
        FileScorer.close(scorer)


@pytest.fixture
def score(in_process, file_scorers, causalproto_model, monkeypatch):
    """`score_archive(archive, out, ...)` in this process. The model and its decoders are loaded once per module."""

    def get_file_scorer(config, thread_count):
        if config.model_id not in file_scorers:
            file_scorers[config.model_id] = FileScorer(config, thread_count)
            file_scorers[config.model_id].close = lambda: None
        return file_scorers[config.model_id]

    monkeypatch.setattr(job, "FileScorer", get_file_scorer)
    return lambda archive, out, model=causalproto_model, **options: job.score_archive(archive, model, out, **options)


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.slow)])
def root(request, tmp_path):
    """An empty location on each backend."""
    return str(tmp_path) if request.param == "disk" else request.getfixturevalue("s3")
