"""The precisions and kernels that a backbone can run with."""

import platform
from typing import NamedTuple

import torch


class ExecutionMode(NamedTuple):
    """A precision, and whether oneDNN's fused kernels run. The default is the reference of the parity check."""

    precision: torch.dtype = torch.float32
    fused: bool = False

    def __str__(self) -> str:
        """Return the name that manifests and cache keys store, such as `bfloat16-fused`."""
        return str(self.precision).removeprefix("torch.") + ("-fused" if self.fused else "")


def list_execution_modes(device: torch.device) -> list[ExecutionMode]:
    """Return the modes that `device` supports in hardware, from the fastest to the reference."""
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return [ExecutionMode(torch.bfloat16 if has_bfloat16 else torch.float16), ExecutionMode()]
    if device.type != "cpu":
        return [ExecutionMode()]
    can_fuse = platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
    has_bfloat16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    precisions = [torch.bfloat16, torch.float32] if has_bfloat16 else [torch.float32]
    fusion_options = [True, False] if can_fuse else [False]
    return [ExecutionMode(precision, fused) for precision in precisions for fused in fusion_options]
