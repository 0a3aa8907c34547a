"""Upper bounds on scoring throughput: that of the backbone alone and of decoding alone, on every core."""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks.commands import CORE_COUNT
from skinray.devices import WARMUP_CALLS
from skinray.images import decode_image
from skinray.inference import Scorer


def measure_throughput(
    step: Callable[[], object], images_per_step: int, seconds: float, thread_count: int = 1
) -> float:
    """Return the images per second of calling `step` for `seconds`, after a warm-up, on `thread_count` threads."""

    def read_synchronized_clock() -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    def measure_thread() -> float:
        for _ in range(WARMUP_CALLS + 1 if torch.cuda.is_available() else 1):
            step()
        start_time = read_synchronized_clock()
        step_count = 0
        while time.perf_counter() - start_time < seconds:
            step()
            step_count += 1
        return step_count * images_per_step / (read_synchronized_clock() - start_time)

    if thread_count == 1:  # a stock script allocates from the main thread's malloc arena
        return measure_thread()
    with ThreadPoolExecutor(thread_count) as pool:
        futures = [pool.submit(measure_thread) for _ in range(thread_count)]
    return sum(future.result() for future in futures)


def _measure_decoding(files: list[bytes], size: int, seconds: float) -> float:
    """Return the images per second of decoding `files`. It runs in a forked process, which must not use CUDA."""
    start_time = time.perf_counter()
    image_count = 0
    while (elapsed_seconds := time.perf_counter() - start_time) < seconds:
        for file in files:
            decode_image(file, size)
        image_count += len(files)
    return image_count / elapsed_seconds


def measure_limits(model: str, files: list[bytes], seconds: float = 4) -> dict[str, float]:
    """Return the images per second of the backbone of `model`, of decoding `files`, and of both, by description."""
    original_thread_count = torch.get_num_threads()
    scorer = Scorer.open(model, threads=1)
    size = scorer.manifest.image_size
    is_cpu = scorer.device.type == "cpu"
    pixels = torch.randint(256, (scorer.batch_size, size, size, 3), dtype=torch.uint8, device=scorer.device)
    backbone_throughput = measure_throughput(
        lambda: scorer.model.backbone.forward_with_tta(pixels, spatial=True),
        len(pixels),
        seconds,
        thread_count=CORE_COUNT if is_cpu else 1,
    )
    torch.set_num_threads(original_thread_count)
    with multiprocessing.get_context("fork").Pool(CORE_COUNT) as pool:  # threads would contend for the GIL
        decoding_throughput = sum(pool.starmap(_measure_decoding, [(files, size, seconds)] * CORE_COUNT, chunksize=1))
    if is_cpu:
        combined_throughput = 1 / (1 / backbone_throughput + 1 / decoding_throughput)
    else:
        combined_throughput = min(backbone_throughput, decoding_throughput)
    return {
        f"the backbone alone, in {scorer.execution_mode}": backbone_throughput,
        "decoding alone": decoding_throughput,
        "the upper bound of both": combined_throughput,
    }
