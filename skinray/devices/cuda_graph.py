"""CUDA graphs, which launch a network's hundreds of kernels in one call. Python launches them slower than they run."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch

from skinray.devices.device import Tensors

WARMUP_CALLS = 2


class _CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    static_inputs: Tensors
    static_outputs: Tensors


class CudaGraphRunner:
    """Runs `function` eagerly for the first `WARMUP_CALLS` calls with an input shape, and then replays a CUDA graph.

    A graph replays only the GPU's kernels. So `function` must not synchronize with the GPU, and whatever changes
    between calls must be a tensor on the GPU.
    """

    def __init__(self, function: Callable[[Tensors], Tensors]) -> None:
        self._function = function
        self._lock = threading.Lock()
        self._side_stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        self._memory_pool = torch.cuda.graph_pool_handle()
        self._call_counts: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, _CapturedGraph] = {}

    def __call__(self, inputs: Tensors) -> Tensors:
        shapes = tuple((name, tensor.shape) for name, tensor in inputs.items())
        with self._lock:
            self._call_counts[shapes] += 1
            if self._call_counts[shapes] == WARMUP_CALLS + 1 and _has_free_memory():
                self._graphs[shapes] = self._capture_graph(inputs)
            captured = self._graphs.get(shapes)
            if captured is None:
                return self._run_on_side_stream(inputs)
            for name, tensor in inputs.items():
                captured.static_inputs[name].copy_(tensor)
            captured.graph.replay()
            return {name: tensor.clone() for name, tensor in captured.static_outputs.items()}

    def _run_on_side_stream(self, inputs: Tensors) -> Tensors:
        """Run eagerly on the capture stream. cuBLAS and cuDNN initialize per stream, and cannot during a capture."""
        self._side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._side_stream):
            outputs = self._function(inputs)
        torch.cuda.current_stream().wait_stream(self._side_stream)
        return outputs

    def _capture_graph(self, inputs: Tensors) -> _CapturedGraph:
        graph = torch.cuda.CUDAGraph()
        static_inputs = {name: tensor.clone() for name, tensor in inputs.items()}
        with torch.cuda.graph(graph, self._memory_pool, self._side_stream, capture_error_mode="thread_local"):
            return _CapturedGraph(graph, static_inputs, self._function(static_inputs))


def _has_free_memory() -> bool:
    """Return whether the peak allocation fits on the GPU again, since a graph has its own memory pool.

    A step that needs more than that runs too long to gain from a graph.
    """
    free_bytes, _ = torch.cuda.mem_get_info()
    return torch.cuda.max_memory_allocated() < free_bytes
