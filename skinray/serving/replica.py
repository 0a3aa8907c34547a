"""The work of one replica: decode uploads, run the model on batches, and store each row before responding."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import groupby
from typing import NamedTuple, NoReturn, TypeVar

from ray import serve

from skinray.bundle import read_manifest
from skinray.cluster import ScoringMetrics
from skinray.images import (
    DecoderPool,
    Frame,
    ImageError,
    NotAnImageError,
    TransientDecodeError,
    UnsupportedFormatError,
)
from skinray.inference import Scorer
from skinray.results import CommitOutcome, ImageSource, Result, ResultsWriter, StoredResult, make_error_result

Input = TypeVar("Input")
Output = TypeVar("Output")

_MAINTENANCE_INTERVAL_SECONDS = 3
_MAX_ROWS_PER_COMMIT = 2048

# Serve writes only this logger's records to the replica's log file.
logger = logging.getLogger("ray.serve")


class Upload(NamedTuple):
    """One uploaded image. `uri` and `version` default to the hash of `data`."""

    data: bytes
    uri: str | None
    version: str | None


class ScoreResponse(NamedTuple):
    """The response for one upload. `is_added` is false if the request added no row to RESULTS."""

    result: Result
    status_code: int
    is_added: bool


class ServedModel:
    """Everything that is replaced together when the model changes. A request keeps the instance that it began with."""

    def __init__(self, model_uri: str, results_uri: str, thread_count: int, require_gpu: bool) -> None:
        self.scorer = Scorer.open(model_uri, threads=thread_count, require_gpu=require_gpu)
        self.manifest = self.scorer.manifest
        self.decoders = DecoderPool(thread_count, self.manifest.image_size)
        self.decoders.start()
        self.writer = ResultsWriter(results_uri, self.manifest.id)


class ScoringService:
    """Scores uploads with the model at `model_uri`, and stores their rows at `results_uri`.

    With `require_gpu`, the constructor raises `InputError` if torch cannot use a GPU.
    """

    def __init__(self, model_uri: str, results_uri: str, thread_count: int, require_gpu: bool) -> None:
        self._model_uri = model_uri
        self._load_model = partial(ServedModel, model_uri, results_uri, thread_count, require_gpu)
        self._decode_pool = ThreadPoolExecutor(thread_count)
        self._inference_pool = ThreadPoolExecutor(1)
        self._metrics = ScoringMetrics("serve")
        self.model = self._load_model()
        # With no wait, a batch is whatever arrived during the previous one, and a single request is not delayed.
        batch_size = self.model.scorer.batch_size
        self._predict = serve.batch(batch_wait_timeout_s=0, max_batch_size=batch_size)(self._predict_batch)
        self._commit = serve.batch(batch_wait_timeout_s=0, max_batch_size=_MAX_ROWS_PER_COMMIT)(self._commit_batch)

    async def score_uploads(self, uploads: list[Upload]) -> list[ScoreResponse]:
        """Return a response for each of `uploads`, once every row is stored.

        Raises `TransientDecodeError` if an upload's decoder was killed or is not installed, and stores no row for that
        upload. Raises `OSError` or `InputError` if RESULTS cannot be written.
        """
        model = self.model
        start_time = time.monotonic()
        responses = await asyncio.gather(*(self._score_upload(model, upload) for upload in uploads))
        self._metrics.latency.observe(time.monotonic() - start_time)
        self._metrics.count_images(response.result.status for response in responses)
        return responses

    async def run_maintenance_loop(self) -> NoReturn:
        """Periodically reload the model if it has changed, and compact RESULTS."""
        while True:
            await asyncio.sleep(_MAINTENANCE_INTERVAL_SECONDS)
            for task in (self._reload_model_if_changed, self.model.writer.compact_if_needed):
                try:
                    await asyncio.to_thread(task)
                except Exception as error:
                    logger.warning(
                        "%s failed; still serving model %s: %s", task.__name__, self.model.manifest.id, error
                    )

    async def _score_upload(self, model: ServedModel, upload: Upload) -> ScoreResponse:
        loop = asyncio.get_running_loop()
        source, decoded = await loop.run_in_executor(self._decode_pool, _decode_upload, model, upload)
        if isinstance(decoded, ImageError):
            result = make_error_result(source, model.manifest.id, decoded)
        else:
            result = await self._predict((model, (decoded, source)))

        stored = await self._commit((model, result))
        if stored.outcome is CommitOutcome.CONFLICT:
            conflict = ImageError("this uri and version already have a row, made from other bytes: send a new version")
            return ScoreResponse(make_error_result(source, model.manifest.id, conflict), 409, is_added=False)
        status_code = 200
        if stored.result.status == "error":
            status_code = 415 if isinstance(decoded, NotAnImageError | UnsupportedFormatError) else 422
        return ScoreResponse(stored.result, status_code, is_added=stored.outcome is CommitOutcome.ADDED)

    async def _predict_batch(self, requests: list[tuple[ServedModel, tuple[Frame, ImageSource]]]) -> list[Result]:
        self._metrics.batch_size.observe(len(requests))
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._inference_pool, _map_by_model, requests, _score_frames)

    async def _commit_batch(self, requests: list[tuple[ServedModel, Result]]) -> list[StoredResult]:
        return await asyncio.to_thread(_map_by_model, requests, lambda model, rows: model.writer.commit_results(rows))

    def _reload_model_if_changed(self) -> None:
        # `skinray edit` can change a manifest and keep its id.
        if read_manifest(self._model_uri) != self.model.manifest:
            self.model = self._load_model()
            logger.info("now serving model %s", self.model.manifest.id)


def _decode_upload(model: ServedModel, upload: Upload) -> tuple[ImageSource, Frame | ImageError]:
    """Return the source of `upload`, and its frame or the permanent error that is to be stored for it."""
    sha256 = hashlib.sha256(upload.data).hexdigest()
    source = ImageSource(upload.uri or f"sha256:{sha256}", upload.version or sha256, sha256)
    try:
        return source, model.decoders.decode(upload.data)
    except TransientDecodeError:
        raise
    except ImageError as error:
        return source, error.with_traceback(None)


def _score_frames(model: ServedModel, inputs: list[tuple[Frame, ImageSource]]) -> list[Result]:
    return model.scorer.score_frames([frame for frame, _ in inputs], [source for _, source in inputs])


def _map_by_model(
    requests: list[tuple[ServedModel, Input]], function: Callable[[ServedModel, list[Input]], list[Output]]
) -> list[Output]:
    """Apply `function` to each run of `requests` with the same model. Just after a reload, a batch can have two."""
    groups = groupby(requests, key=lambda request: request[0])
    return [output for model, group in groups for output in function(model, [value for _, value in group])]
