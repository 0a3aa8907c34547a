"""The pipeline from files to rows in one process: fetching, decoding and inference, overlapped."""

import gc
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from skinray import storage
from skinray.batch.fetch import BatchOutput, FetchedFile, SkippedFile, classify_decode_error, fetch_file
from skinray.batch.listing import batched
from skinray.errors import SkinrayError
from skinray.images import DecoderPool, Frame, ImageError
from skinray.results import DriftAccumulator, FetchFailure, ImageSource, Result, to_table
from skinray.storage import FileInfo

# Each actor takes seconds to start and holds its own copy of torch, but its threads contend for one GIL.
CORES_PER_ACTOR = 2
# One GIL cannot saturate a GPU. Each actor also holds the weights and a CUDA context in the GPU's memory.
_CORES_PER_GPU_ACTOR = 4
_MAX_ACTORS_PER_GPU = 4
# With this limit, the actors on one GPU need no more activation memory than one actor with all their cores.
_BATCH_SIZE_PER_CORE = 8
# Enough concurrent requests to hide an object store's latency.
_S3_FETCH_THREADS = 12
# One thread builds rows while the other's batch is on the GPU.
_GPU_INFERENCE_THREADS = 2
# One batch is being decoded, one is in the model, and one is being converted to rows.
_PIPELINE_DEPTH = 3


class ScoringJobConfig(NamedTuple):
    """The settings that every worker of a scoring run receives. `archive` and `model` are URIs."""

    archive: str
    model: str
    model_id: str
    image_size: int


class _DecodedFile(NamedTuple):
    frame: Frame
    source: ImageSource


class FileScorer:
    """Scores files on `thread_count` cores. With `require_gpu`, a GPU that torch cannot use is an InputError."""

    def __init__(self, config: ScoringJobConfig, thread_count: int, require_gpu: bool = False) -> None:
        self._model_id = config.model_id
        self._decoder_pool = DecoderPool(thread_count, config.image_size)
        self._decoder_pool.start()
        extra_fetch_threads = 1 if storage.is_local(config.archive) else _S3_FETCH_THREADS
        self._fetch_pool = ThreadPoolExecutor(thread_count + extra_fetch_threads)

        with _freeze_gc_after():
            import torch  # imported late: the driver of a Ray job never needs it

            from skinray.devices import describe_device
            from skinray.inference import Scorer

        self._restore_thread_count = partial(torch.set_num_threads, torch.get_num_threads())
        # Threads with one batch each never synchronise, as they would at every layer of a common batch.
        self._scorer = Scorer.open(config.model, threads=1, require_gpu=require_gpu)
        self._device_name = describe_device(self._scorer.device)
        is_gpu = self._scorer.device.type == "cuda"
        self._inference_pool = ThreadPoolExecutor(_GPU_INFERENCE_THREADS if is_gpu else thread_count)
        self._pipeline_pool = ThreadPoolExecutor(_PIPELINE_DEPTH)
        if self._scorer.manifest.id != config.model_id:
            raise SkinrayError(f"the model at {config.model} was replaced during the run")
        self.batch_size = min(self._scorer.batch_size, _BATCH_SIZE_PER_CORE * thread_count)
        self._scorer.batch_size = self.batch_size
        self._scorer.capture_cuda_graph()

    def score_files(self, files: Sequence[FileInfo]) -> BatchOutput:
        """Return the outcomes of `files`. Concurrent calls overlap one's reads with another's inference."""
        output = BatchOutput(device=self._device_name)
        results: list[Result] = []

        def iter_decoded_files() -> Iterator[_DecodedFile]:
            for outcome in self._fetch_pool.map(self._load_file, files):
                if isinstance(outcome, _DecodedFile):
                    yield outcome
                elif isinstance(outcome, Result):
                    results.append(outcome)
                elif isinstance(outcome, SkippedFile):
                    output.skipped.append(outcome)
                else:
                    output.failures.append(outcome)

        batches = batched(iter_decoded_files(), self.batch_size)
        for batch_results, drift in self._inference_pool.map(self._score_batch, batches):
            results += batch_results
            output.drift.merge(drift)
        for result in results:
            output.drift.update_diagnosis(result.status, result.diagnosis)
        output.rows = to_table(results)
        return output

    def iter_outputs(self, file_batches: Iterable[Sequence[FileInfo]]) -> Iterator[BatchOutput]:
        """Yield `score_files` of each of `file_batches`, in order, with `_PIPELINE_DEPTH` of them in progress."""
        futures: deque[Future[BatchOutput]] = deque()
        for files in file_batches:
            futures.append(self._pipeline_pool.submit(self.score_files, files))
            if len(futures) > _PIPELINE_DEPTH:
                yield futures.popleft().result()
        yield from (future.result() for future in futures)

    def close(self) -> None:
        for pool in (self._fetch_pool, self._inference_pool, self._pipeline_pool):
            pool.shutdown(cancel_futures=True)
        self._decoder_pool.close()
        self._restore_thread_count()

    def _score_batch(self, batch: list[_DecodedFile]) -> tuple[list[Result], DriftAccumulator]:
        frames, sources = zip(*batch, strict=True)
        drift = DriftAccumulator()
        return self._scorer.score_frames(frames, sources, drift=drift), drift

    def _load_file(self, file: FileInfo) -> _DecodedFile | Result | SkippedFile | FetchFailure:
        fetched = fetch_file(file, self._model_id)
        if not isinstance(fetched, FetchedFile):
            return fetched
        try:
            return _DecodedFile(self._decoder_pool.decode(fetched.data), fetched.source)
        except ImageError as error:
            return classify_decode_error(file, fetched.source, self._model_id, error)


def get_actors_per_gpu(core_count: int) -> int:
    """Return how many actors should use a GPU that has `core_count` cores."""
    return min(max(core_count // _CORES_PER_GPU_ACTOR, 1), _MAX_ACTORS_PER_GPU)


@contextmanager
def _freeze_gc_after() -> Iterator[None]:
    """Exempt all objects that exist after the block from garbage collection. torch and timm create many on import."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
