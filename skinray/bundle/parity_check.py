"""The parity check: a bundle scores only in execution modes that agreed with float32 at export."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from skinray.bundle.manifest import ParityCheck
from skinray.devices import CPU, ExecutionMode, list_execution_modes
from skinray.models import Model

MAX_MEAN_DIFFERENCE = 0.01
MAX_TIE_MARGIN = 0.05


def compare_probabilities(reference: Tensor, candidate: Tensor) -> ParityCheck:
    """Compare `candidate` with `reference`, both class probabilities [images, classes].

    An image's difference is the largest over its classes. A changed diagnosis counts unless the two classes are
    within MAX_TIE_MARGIN in `reference`.
    """
    mean_difference = (reference - candidate).abs().amax(1).mean()
    margins = reference.amax(1) - reference.gather(1, candidate.argmax(1, keepdim=True))[:, 0]
    changed_count = int((margins > MAX_TIE_MARGIN).sum())
    return ParityCheck(
        images=len(reference),
        mean_difference=mean_difference.item() if mean_difference.isfinite() else None,
        changed_diagnoses=changed_count,
        accepted=bool(mean_difference < MAX_MEAN_DIFFERENCE) and not changed_count,
    )


def check_execution_modes(model: Model, compute_probabilities: Callable[[], Tensor]) -> dict[str, ParityCheck]:
    """Call `compute_probabilities` with `model` in each execution mode, and compare each result with float32.

    The CPU's modes are checked as well as those of the model's device, because a model is often trained on one and
    scored on the other. The device and mode of `model` are restored.
    """
    original_device = model.device
    original_mode = model.backbone.execution_mode
    devices_by_mode = {mode: device for device in (CPU, original_device) for mode in list_execution_modes(device)}
    devices_by_mode[ExecutionMode()] = CPU  # a GPU's float32 convolutions round like float16
    probabilities_by_mode = {}
    for mode, device in devices_by_mode.items():
        model.to(device).set_execution_mode(mode)
        probabilities_by_mode[mode] = compute_probabilities().cpu()
    model.to(original_device).set_execution_mode(original_mode)
    reference = probabilities_by_mode.pop(ExecutionMode())
    return {str(mode): compare_probabilities(reference, candidate) for mode, candidate in probabilities_by_mode.items()}


def select_execution_mode(device: torch.device, checks: Mapping[str, ParityCheck]) -> ExecutionMode:
    """Return the fastest mode of `device` that `checks` accept, or float32 if they accept none."""
    accepted_names = {name for name, check in checks.items() if check.accepted}
    return next((mode for mode in list_execution_modes(device) if str(mode) in accepted_names), ExecutionMode())
