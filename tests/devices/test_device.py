import pytest
import torch

from skinray.devices import CPU, ExecutionMode, describe_device, list_execution_modes, select_device
from skinray.errors import InputError


@pytest.fixture
def cuda_unavailable(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_select_device_returns_the_cpu_when_no_gpu_is_required(cuda_unavailable):
    assert select_device() == CPU


@pytest.mark.parametrize(
    ("cuda_version", "expected_message"),
    [
        ("13.0", "CUDA 13.0, and needs NVIDIA driver 580 or newer"),
        ("12.8", "CUDA 12.8, and needs NVIDIA driver 525 or newer"),
        ("99.1", "CUDA 99.1, and needs an NVIDIA driver that supports that version"),
        (None, "no CUDA support"),
    ],
)
def test_select_device_names_the_driver_when_a_required_gpu_is_unusable(
    cuda_version, expected_message, cuda_unavailable, monkeypatch
):
    monkeypatch.setattr(torch.version, "cuda", cuda_version)
    with pytest.raises(InputError, match=expected_message):
        select_device(require_gpu=True)


def test_describe_device_names_the_gpu_model(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA L4")
    assert describe_device(torch.device("cuda", 1)) == "cuda (NVIDIA L4)"
    assert describe_device(CPU) == "cpu"


def test_list_execution_modes_ends_with_the_reference():
    assert list_execution_modes(CPU)[-1] == ExecutionMode()
