"""Runs a backbone's frozen blocks on the CPU with fused oneDNN kernels, from graphs traced through timm's blocks.

A convolution or linear layer is fused with the addition and the activation that follow it, and its weights are packed
once instead of for every batch. These are the kernels that `torch.compile` would call, with no compilation time.
"""

import copy
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from timm.layers.activations import GELU
from timm.layers.mlp import Mlp
from timm.models import resnet
from torch import Tensor, fx, nn


class _Activation(NamedTuple):
    """oneDNN's `attr` and `algorithm` arguments."""

    name: str
    algorithm: str


_FUSABLE_BLOCKS = (resnet.BasicBlock, resnet.Bottleneck, Mlp)
_ACTIVATIONS: dict[type | None, _Activation] = {
    nn.ReLU: _Activation("relu", ""),
    nn.GELU: _Activation("gelu", "none"),
    GELU: _Activation("gelu", "none"),
}
_NO_ACTIVATION = _Activation("none", "")
_LINEAR_BATCH_SIZE_HINT = 1024
_kernels = torch.ops.mkldnn


def fuse_stage(stage: nn.Module) -> None:
    """Replace the `forward` of each fusable block in `stage`. Call it again after the weights change."""
    for block in stage.modules():
        if type(block) in _FUSABLE_BLOCKS:
            block.forward = _build_fused_block(block).forward


def unfuse_stage(stage: nn.Module) -> None:
    """Restore the original `forward` of each block in `stage`."""
    for block in stage.modules():
        vars(block).pop("forward", None)


class _FusedLayer(nn.Module):
    def __init__(self, layer: nn.Conv2d | nn.Linear, activation: _Activation) -> None:
        super().__init__()
        self._layer = layer
        self._bias = layer.bias
        self._activation_arguments = (activation.name, (), activation.algorithm)
        self._packed_weights: dict[torch.Size, Tensor] = {}

    def forward(self, inputs: Tensor, shortcut: Tensor | None = None) -> Any:
        layer = self._layer
        activation = self._activation_arguments
        if isinstance(layer, nn.Linear):
            weight = self._get_packed_weight(
                torch.Size(), lambda: _kernels._reorder_linear_weight(layer.weight, _LINEAR_BATCH_SIZE_HINT)
            )
            return _kernels._linear_pointwise(inputs, weight, self._bias, *activation)
        geometry = (layer.padding, layer.stride, layer.dilation, layer.groups)
        weight = self._get_packed_weight(
            inputs.shape[1:], lambda: _kernels._reorder_convolution_weight(layer.weight, *geometry, inputs.shape)
        )
        if shortcut is None:
            return _kernels._convolution_pointwise(inputs, weight, self._bias, *geometry, *activation)
        return _kernels._convolution_pointwise.binary(
            inputs, shortcut, weight, self._bias, *geometry, "add", 1.0, *activation
        )

    def _get_packed_weight(self, input_shape: torch.Size, pack_weight: Callable[[], Tensor]) -> Tensor:
        """Return the cached result of `pack_weight`. A convolution's best layout depends on its `input_shape`."""
        if input_shape not in self._packed_weights:
            self._packed_weights[input_shape] = pack_weight()
        return self._packed_weights[input_shape]


def _trace_block(block: nn.Module) -> fx.Graph:
    """Return the graph of `block`. fx's own tracer patches nn.Module globally, which breaks models in other threads."""
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)

    def build_proxy_module(module: nn.Module, path: str) -> Any:
        if path and not isinstance(module, nn.Sequential):
            return lambda *inputs: tracer.create_proxy("call_module", path, inputs, {})
        proxy_module = copy.copy(module)
        proxy_module._modules = {
            name: build_proxy_module(child, f"{path}.{name}".lstrip(".")) for name, child in module.named_children()
        }
        return proxy_module

    input_proxy = fx.Proxy(graph.placeholder("inputs"), tracer)
    graph.output(type(block).forward(build_proxy_module(block, ""), input_proxy).node)
    return graph


def _build_fused_block(block: nn.Module) -> fx.GraphModule:
    graph = _trace_block(block)
    modules = dict(block.named_modules())

    def get_module_type(node: fx.Node) -> type | None:
        return type(modules[str(node.target)]) if node.op == "call_module" else None

    def get_sole_user(node: fx.Node) -> fx.Node:
        """Return the only node that uses the result of `node`, or `node` itself if there are several."""
        return next(iter(node.users)) if len(node.users) == 1 else node

    for node in list(graph.nodes):
        if get_module_type(node) in (nn.Identity, nn.Dropout):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
    for node in [node for node in graph.nodes if get_module_type(node) in (nn.Conv2d, nn.Linear)]:
        fused_nodes = [node]
        inputs = [*node.args]
        if get_module_type(node) is nn.Conv2d and (addition := get_sole_user(node)).target is operator.add:
            fused_nodes.append(addition)
            inputs += [operand for operand in addition.args if operand is not node]
        next_node = get_sole_user(fused_nodes[-1])
        activation = _ACTIVATIONS.get(get_module_type(next_node), _NO_ACTIVATION)
        if activation != _NO_ACTIVATION:
            fused_nodes.append(next_node)
        name = f"fused_{node.name}"
        modules[name] = _FusedLayer(modules[node.target], activation)
        with graph.inserting_after(fused_nodes[-1]):
            fused_nodes[-1].replace_all_uses_with(graph.call_module(name, tuple(inputs)))
        for fused_node in reversed(fused_nodes):
            graph.erase_node(fused_node)
    return fx.GraphModule(modules, graph)
