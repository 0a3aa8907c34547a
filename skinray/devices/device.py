"""Selecting and describing the compute device, and copying tensors to it."""

from functools import cache

import torch
from torch import Tensor

from skinray.errors import InputError

Tensors = dict[str, Tensor]

CPU = torch.device("cpu")

# From NVIDIA's table of minor version compatibility, for Linux.
_MIN_DRIVER_BY_CUDA_MAJOR = {"11": 450, "12": 525, "13": 580}


def select_device(require_gpu: bool = False) -> torch.device:
    """Return the current CUDA device if torch can use one, and otherwise the CPU.

    A process for which Ray has reserved a GPU passes `require_gpu`, and gets an `InputError` instead of the CPU: Ray
    counts GPUs without torch, so it also reserves those whose driver is too old for torch.
    """
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if require_gpu:
        raise InputError(
            f"Ray reserved a GPU that torch {torch.__version__} cannot use: {_describe_cuda_requirement()}."
            " To compute on the CPU, set CUDA_VISIBLE_DEVICES to an empty string where Ray starts"
        )
    return CPU


def describe_device(device: torch.device) -> str:
    """Return the name of `device` for summaries: `cpu`, or for example `cuda (NVIDIA H100 80GB HBM3)`."""
    return f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else device.type


def get_inference_batch_size(device: torch.device) -> int:
    """Return the number of images per forward pass on `device`. A CPU is fastest while activations fit its cache."""
    return 128 if device.type == "cuda" else 8


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`. A copy to a GPU uses pinned memory and its own stream, so the host never blocks."""
    if device.type != "cuda" or tensor.is_cuda:
        return tensor.to(device)
    copy_stream = _get_copy_stream(device)
    with torch.cuda.stream(copy_stream):
        device_tensor = tensor.pin_memory().to(device, non_blocking=True)
    compute_stream = torch.cuda.current_stream(device)
    compute_stream.wait_stream(copy_stream)
    device_tensor.record_stream(compute_stream)
    return device_tensor


@cache
def _get_copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def _describe_cuda_requirement() -> str:
    cuda_version = torch.version.cuda
    if cuda_version is None:
        return "this build has no CUDA support, so install a CUDA build of torch and an NVIDIA driver that supports it"
    min_driver = _MIN_DRIVER_BY_CUDA_MAJOR.get(cuda_version.partition(".")[0])
    driver = f"NVIDIA driver {min_driver} or newer" if min_driver else "an NVIDIA driver that supports that version"
    return f"it is built for CUDA {cuda_version}, and needs {driver} (`nvidia-smi` shows the installed version)"
