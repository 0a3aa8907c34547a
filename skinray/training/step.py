"""One optimization step, whose gradients are the same on any number of workers."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from skinray.config import OptimizationConfig
from skinray.devices import CudaGraphRunner, Tensors
from skinray.models import ModelOutput, Objective
from skinray.training.data.loader import Batch
from skinray.training.distributed import DistributedContext
from skinray.training.optimizer import build_optimizer, get_trainable_parameters, set_learning_rates

MAX_GRADIENT_NORM = 5.0


class _LossModule(nn.Module):
    """The module that DDP wraps. It registers only the trainable `parameters`, so DDP broadcasts no frozen stage."""

    def __init__(self, parameters: list[nn.Parameter], compute_losses: Callable[[Batch], Tensors]) -> None:
        super().__init__()
        self.trainable_parameters = nn.ParameterList(parameters)
        self._compute_losses = compute_losses

    def forward(self, batch: Batch) -> Tensors:
        return self._compute_losses(batch)


class TrainStep:
    """Updates `objective` from one batch per call. `logit_offsets` is added to the class logits of every batch."""

    def __init__(
        self, objective: Objective, config: OptimizationConfig, logit_offsets: Tensor, distributed: DistributedContext
    ) -> None:
        self._objective = objective
        self._config = config
        self._logit_offsets = logit_offsets
        self._distributed = distributed
        self._parameters = list(get_trainable_parameters(objective).values())
        self._loss_module: nn.Module = _LossModule(self._parameters, self._compute_losses)
        if distributed.world_size > 1:
            self._loss_module = DistributedDataParallel(self._loss_module, find_unused_parameters=True)
        self._optimizer = build_optimizer(objective, config, distributed.device)
        self.optimizers = [self._optimizer, *objective.get_inner_optimizers()]
        uses_float16 = objective.backbone.precision == torch.float16
        self._grad_scaler = torch.amp.GradScaler(distributed.device.type, enabled=uses_float16)
        self._run_update: Callable[[Tensors], Tensors] = self._update_parameters
        # DDP's search for unused parameters synchronizes with the GPU, so it cannot be captured.
        if distributed.device.type == "cuda" and distributed.world_size == 1:
            self._enable_cuda_graph()

    def __call__(self, batch: Batch, progress: float) -> Tensors:
        """Take one step on `batch`, at the learning rates for `progress` in [0, 1], and return the loss terms."""
        set_learning_rates(self._optimizer, progress, self._config.warmup)
        return self._run_update(batch.to_dict())

    def forward_backward(self, batch: Batch) -> Tensors:
        """Compute the gradients for `batch`, and return the detached loss terms."""
        self._optimizer.zero_grad()
        losses = self._loss_module(batch)
        torch.autograd.backward(self._grad_scaler.scale(torch.stack(list(losses.values())).sum()))
        self._grad_scaler.unscale_(self._optimizer)
        return {name: loss.detach() for name, loss in losses.items()}

    def has_finite_parameters(self) -> bool:
        return bool(nn.utils.get_total_norm(self._parameters).isfinite())

    def _update_parameters(self, batch_tensors: Tensors) -> Tensors:
        losses = self.forward_backward(Batch.from_dict(batch_tensors))
        nn.utils.clip_grad_norm_(self._parameters, MAX_GRADIENT_NORM, foreach=True)
        self._grad_scaler.step(self._optimizer)
        self._grad_scaler.update()
        return losses

    def _compute_losses(self, batch: Batch) -> Tensors:
        local_output = self._objective(batch.activations)
        tensors = self._distributed.all_gather_with_grad(local_output.to_dict(), len(batch.targets.labels))
        logit_offsets = self._logit_offsets
        if batch.logit_offsets is not None:
            logit_offsets = logit_offsets + batch.logit_offsets
        return self._objective.compute_losses(ModelOutput.from_dict(tensors), batch.targets, logit_offsets)

    def _enable_cuda_graph(self) -> None:
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["capturable"] = True
        # The optimizer warns about the eager warm-up steps that precede a capture.
        warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
        self._run_update = CudaGraphRunner(self._update_parameters)
