"""Regularizers for fine-tuning, which keep a backbone from memorizing the few images of a rare class."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.nn.functional as F
from timm.models import convnext, swin_transformer, vision_transformer
from torch import Tensor, nn

from skinray.devices import Tensors
from skinray.models import Activations, Backbone, BlackBox, LabelSpace, ModelOutput, Targets

DROPOUT = 0.2
# Each returns its input plus a residual branch.
_RESIDUAL_BLOCKS = (convnext.ConvNeXtBlock, swin_transformer.SwinTransformerBlock, vision_transformer.Block)


class ManifoldMixupClassifier(BlackBox):
    """A linear classifier with manifold mixup (Verma et al. 2019) at the input of the first trainable stage.

    The mixing weight is drawn from Beta(`alpha`, `alpha`). An `alpha` of 0 disables mixup.
    """

    def __init__(self, backbone: Backbone, label_space: LabelSpace, alpha: float) -> None:
        super().__init__(backbone, label_space, DROPOUT)
        self._alpha = alpha

    def forward(self, activations: Activations) -> ModelOutput:
        if not (self.training and self._alpha):
            return super().forward(activations)
        # Sampled on the device, so that each replay of a CUDA graph has its own weight.
        alpha = self.head.bias.new_full((), self._alpha)
        sample = torch.distributions.Beta(alpha, alpha, validate_args=False).sample()
        mixing_weight = torch.minimum(sample, 1 - sample)
        inputs = {
            name: tensor if tensor.is_floating_point() else tensor.float() for name, tensor in activations.items()
        }
        mixed_inputs = {name: tensor.lerp(tensor.flip(0), mixing_weight) for name, tensor in inputs.items()}
        values = super().forward(mixed_inputs).values
        # A partner's index is stored relative to the row, so that it stays valid after all ranks' rows are gathered.
        indices = torch.arange(len(values), dtype=values.dtype, device=values.device)[:, None]
        intermediates = {
            "partner_offsets": indices.flip(0) - indices,
            "mixing_weights": mixing_weight.expand_as(indices),
        }
        return ModelOutput(values, intermediates=intermediates)

    def compute_losses(self, output: ModelOutput, targets: Targets, logit_offsets: Tensor) -> Tensors:
        if "mixing_weights" not in output.intermediates:
            return super().compute_losses(output, targets, logit_offsets)
        values = output.values
        indices = torch.arange(len(values), device=values.device)
        partner_indices = (indices + output.intermediates["partner_offsets"][:, 0].long()).clamp_max(len(values) - 1)

        def mix_rows(tensor: Tensor) -> Tensor:
            return tensor.lerp(tensor[partner_indices], output.intermediates["mixing_weights"].detach())

        logits = values + self.head.bias + mix_rows(logit_offsets.expand_as(values))
        return {"diagnosis": F.cross_entropy(logits, mix_rows(F.one_hot(targets.labels, values.shape[1]).float()))}


@contextmanager
def apply_stochastic_depth(stages: nn.Module, drop_rate: float) -> Iterator[None]:
    """While gradients are enabled, make each residual block in `stages` skip `drop_rate` of the batch.

    timm's DropPath would still compute the dropped rows.
    """
    pending: list[tuple[Tensor, Tensor]] = []

    def get_channel_axis(block: nn.Module) -> int:
        """Return the axis that is last in memory. Selecting and adding rows is fastest with it last."""
        return 1 if isinstance(block, convnext.ConvNeXtBlock) else -1

    def select_rows(block: nn.Module, inputs: tuple[Tensor]) -> Tensor | None:
        if not torch.is_grad_enabled():
            return None
        state = inputs[0].movedim(get_channel_axis(block), -1).float()
        kept_count = max(round(len(state) * (1 - drop_rate)), 1)
        kept_indices = torch.randperm(len(state), device=state.device)[:kept_count]
        pending.append((state, kept_indices))
        return state.index_select(0, kept_indices).movedim(-1, get_channel_axis(block))

    def add_residuals(block: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor | None:
        if not pending:
            return None
        state, kept_indices = pending.pop()
        residuals = (output - inputs[0]).movedim(get_channel_axis(block), -1)
        state = state.index_add(0, kept_indices, residuals, alpha=len(state) / len(kept_indices))
        return state.movedim(-1, get_channel_axis(block))

    with ExitStack() as hooks:
        for block in stages.modules():
            if drop_rate and isinstance(block, _RESIDUAL_BLOCKS):
                hooks.enter_context(block.register_forward_pre_hook(select_rows))
                hooks.enter_context(block.register_forward_hook(add_residuals))
        yield
