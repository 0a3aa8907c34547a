"""The Ray Data job of a scoring run: a pool of actors, each with the model, scores the chunks of a listing."""

import math
import pickle
from collections.abc import Generator, Iterator

import pyarrow as pa
import ray
import ray.data
from ray.exceptions import RayError

from skinray import storage
from skinray.batch.archive import encode_uri
from skinray.batch.fetch import BatchOutput
from skinray.batch.file_scorer import CORES_PER_ACTOR, FileScorer, ScoringJobConfig, get_actors_per_gpu
from skinray.batch.listing import batched, deserialize_files, serialize_files
from skinray.cluster import ScoringMetrics, WorkerPlan, connect_to_cluster, override_environment, plan_workers
from skinray.errors import InputError, SkinrayError, wrap_worker_error
from skinray.results import FetchFailure

# The chunks that one actor call scores.
Task = list[bytes]

# Tasks are small enough to balance the load and to lose little in a crash, and large enough to saturate a GPU.
_TASKS_PER_WORKER = 64
_MIN_GPU_CHUNKS_PER_TASK = 8
_MAX_CHUNKS_PER_TASK = 16
_TASK_RETRIES = 1
_MAX_LOST_TASKS = 50
# Regardless of `resource_limits`, Ray Data's default autoscaler keeps a node for one actor more than the pool can have.
_AUTOSCALER_ENVIRONMENT = {"RAY_DATA_CLUSTER_AUTOSCALER": "V2"}


class ScoreImages:
    """The actor class. Ray's dashboard shows its name.

    It returns errors instead of raising them, since a task that raises cannot be told from one whose actor died.
    """

    def __init__(self, config: ScoringJobConfig, thread_count: int) -> None:
        self._metrics = ScoringMetrics("batch")
        self._startup_error: InputError | None = None
        try:
            storage.require_visible(*filter(storage.is_local, (config.archive, config.model)))
            self._scorer = FileScorer(config, thread_count, require_gpu=bool(ray.get_gpu_ids()))
        except InputError as error:
            self._startup_error = error

    def __call__(self, task: pa.Table) -> pa.Table:
        outcome = self._startup_error or self._score_chunks(task["chunks"][0].as_py())
        return pa.table({"task_id": task["task_id"], "outcome": [pickle.dumps(outcome)]})

    def _score_chunks(self, chunks: Task) -> BatchOutput | SkinrayError:
        try:
            output = self._scorer.score_files(deserialize_files(chunks))
        except Exception as error:  # the fault of no single file, so it ends the run
            return wrap_worker_error("a scoring worker failed", error)
        self._metrics.count_images(output.rows["status"].to_pylist())
        return output


def score_on_ray(chunks: list[bytes], config: ScoringJobConfig, worker_count: int | None) -> Iterator[BatchOutput]:
    """Yield the outputs of all files in `chunks`, in no fixed order. `worker_count` counts GPUs if there are any."""
    with connect_to_cluster(), override_environment(_AUTOSCALER_ENVIRONMENT):
        plan = _plan_actors(worker_count)
        min_task_size = _MIN_GPU_CHUNKS_PER_TASK if plan.gpus else 1
        task_size = min(max(len(chunks) // (plan.count * _TASKS_PER_WORKER), min_task_size), _MAX_CHUNKS_PER_TASK)
        lost_tasks = yield from _run_tasks(list(batched(chunks, task_size)), config, plan, tasks_per_actor=2)
        # A file in each lost task kills its actor on every attempt. In a task of its own, it affects no other file.
        single_file_tasks = [[serialize_files([file])] for task in lost_tasks for file in deserialize_files(task)]
        lost_tasks = yield from _run_tasks(single_file_tasks, config, plan, tasks_per_actor=1)
        for task in lost_tasks:
            (file,) = deserialize_files(task)
            yield BatchOutput(failures=[FetchFailure(encode_uri(file.uri), "its worker died at every attempt")])


def _plan_actors(worker_count: int | None) -> WorkerPlan:
    plan = plan_workers(worker_count)
    if plan.gpus:
        return plan.split_gpus(get_actors_per_gpu(plan.threads))
    if worker_count is None:
        multi_core_plan = plan_workers(max(plan.count // CORES_PER_ACTOR, 1))
        if multi_core_plan.threads >= CORES_PER_ACTOR:  # false if a node has only one core
            return multi_core_plan
    return plan


def _run_tasks(
    tasks: list[Task], config: ScoringJobConfig, plan: WorkerPlan, tasks_per_actor: int
) -> Generator[BatchOutput, None, list[Task]]:
    """Yield the output of each of `tasks` as it completes, and return the tasks that were lost with their actors."""
    if not tasks:
        return []
    pending_tasks = dict(enumerate(tasks))
    dataset = ray.data.from_blocks(
        [pa.table({"task_id": [task_id], "chunks": [chunks]}) for task_id, chunks in pending_tasks.items()]
    )
    dataset.context.max_errored_blocks = _MAX_LOST_TASKS
    dataset.context.max_consecutive_actor_init_deaths = 2 * plan.count
    if plan.gpus:
        limits = ray.data.ExecutionResources.for_limits(gpu=math.ceil(plan.count * plan.gpus))
        dataset.context.execution_options.resource_limits = limits
    dataset = dataset.map_batches(
        ScoreImages,
        fn_constructor_args=(config, plan.threads),
        batch_size=1,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(
            size=min(plan.count, len(tasks)),
            # Concurrent tasks tend to finish together, so one more is queued at the actor.
            max_tasks_in_flight_per_actor=2 * tasks_per_actor - 1,
            max_concurrent_calls_per_actor=tasks_per_actor,
            enable_true_multi_threading=True,
        ),
        num_cpus=plan.cpus,
        num_gpus=plan.gpus,
        max_task_retries=_TASK_RETRIES,
    )
    dataset.set_name("skinray-score")
    try:
        for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            for completed_task in batch.to_pylist():
                outcome = pickle.loads(completed_task["outcome"])
                if isinstance(outcome, SkinrayError):
                    raise outcome
                if pending_tasks.pop(completed_task["task_id"], None):
                    yield outcome
    except RayError as error:
        raise wrap_worker_error("the scoring workers failed", error) from error
    return list(pending_tasks.values())
