"""An ONNX graph with each layer in the precision that a plan gives it.

The file stays standard ONNX. A runtime turns a layer between DequantizeLinear and QuantizeLinear
into integer arithmetic, and folds a weight's Cast and Mul once, as it loads the file.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from dnc_ext.inference.export.onnx_file import serialized

STORED_LEVELS = 127
INTEGER_LEVELS = 63  # with 8 bits, sums saturate on an x86 processor without VNNI
BIAS_LEVELS = 2**30
TINY = 1e-20  # the scale of what is all zeros

Ranges = Mapping[str, tuple[float, float]]  # each activation's least and greatest value


class Precision(IntEnum):
    FLOAT = 0
    STORED = 1  # the weights have 8 bits in the file, and the arithmetic is float32
    INTEGER = 2


@dataclass(frozen=True)
class Layer:
    """A convolution or a matrix product with constant weights."""

    position: int  # among the graph's nodes
    weights: int  # how many
    axis: int  # of the weights' output channels
    activations: tuple[str, ...]  # what integer arithmetic rounds; none if it is not offered

    @property
    def fastest(self) -> Precision:
        return Precision.INTEGER if self.activations else Precision.STORED


Plan = Mapping[Layer, Precision]  # a layer that it lacks stays in float


class IntegerGraph:
    def __init__(self, file: bytes) -> None:
        self._model = onnx.load_from_string(file)
        self._constants = {tensor.name: tensor for tensor in self._model.graph.initializer}
        self._readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in self._model.graph.node:
            for name in node.input:
                self._readers[name].append(node)
        self.layers: list[Layer] = []
        needed = {"features"}  # so the classifier, which follows them, stays in float
        for position, node in reversed(list(enumerate(self._model.graph.node))):
            if needed.intersection(node.output):
                needed.update(node.input)
                if layer := self._layer(position, node):
                    self.layers.insert(0, layer)
        self.activations = sorted({name for each in self.layers for name in each.activations})

    def _layer(self, position: int, node: onnx.NodeProto) -> Layer | None:
        if node.op_type not in ("Conv", "MatMul", "Gemm"):
            return None
        if not all(name in self._constants for name in node.input[1:]):
            return None
        if len(shape := self._constants[node.input[1]].dims) < 2:
            return None
        count, source, result = int(np.prod(shape)), node.input[0], node.output[0]
        if node.op_type == "MatMul":
            return Layer(position, count, len(shape) - 1, (source,) if len(shape) == 2 else ())
        if node.op_type == "Gemm":  # it takes one row for each image, which costs little
            transposed = any(each.name == "transB" and each.i for each in node.attribute)
            return Layer(position, count, 0 if transposed else 1, ())
        if [reader.op_type for reader in self._readers[result]] in (["Relu"], ["Clip"]):
            result = self._readers[result][0].output[0]  # a ReLU becomes its convolution's range
        return Layer(position, count, 0, (source, result))

    def measuring(self) -> bytes:
        """A file whose outputs are the least and the greatest value of each of `activations`."""
        ends = [
            helper.make_node(kind, [name], [f"{name}/{kind}"], keepdims=0)
            for name in self.activations
            for kind in ("ReduceMin", "ReduceMax")
        ]
        model = self._assembled([*self._model.graph.node, *ends], {})
        model.graph.ClearField("output")
        for node in ends:
            model.graph.output.append(helper.make_empty_tensor_value_info(node.output[0]))
        return serialized(model)

    def quantized(self, plan: Plan, ranges: Ranges) -> bytes:
        layers = {layer.position: layer for layer in plan if plan[layer]}
        rounded = {n for each in plan if plan[each] == Precision.INTEGER for n in each.activations}
        edit = _Edit(ranges)
        for position, original in enumerate(self._model.graph.node):
            (node := onnx.NodeProto()).CopyFrom(original)
            node.input[:] = [edit.rounded(n) if n in rounded else n for n in node.input]
            if layer := layers.get(position):
                values = [numpy_helper.to_array(self._constants[n]) for n in original.input[1:]]
                if plan[layer] == Precision.INTEGER:
                    step = edit.grid(original.input[0])[0]
                    node.input[1:] = edit.integers(layer, step, *values)
                else:
                    node.input[1] = edit.stored(layer, values[0])
            edit.nodes.append(node)
        model = self._assembled(edit.nodes, edit.constants)
        model.metadata_props.add(key="quantized", value="int8")
        return serialized(model)

    def _assembled(
        self, nodes: list[onnx.NodeProto], added: Mapping[str, onnx.TensorProto]
    ) -> onnx.ModelProto:
        old, read = self._model, {name for node in nodes for name in node.input}
        kept = {n: t for n, t in self._constants.items() if n in read or not self._readers[n]}
        described = [each for each in old.graph.value_info if each.name not in self._constants]
        ends, constants = (old.graph.input, old.graph.output), [*kept.values(), *added.values()]
        graph = helper.make_graph(nodes, old.graph.name, *ends, constants, value_info=described)
        model = helper.make_model(graph, opset_imports=old.opset_import, functions=old.functions)
        model.metadata_props.extend(old.metadata_props)
        return model


class _Edit:
    """The nodes of a new graph, in order, and the constants that it adds."""

    def __init__(self, ranges: Ranges) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, onnx.TensorProto] = {}
        self._ranges = ranges
        self._rounded: dict[str, str] = {}

    def grid(self, activation: str) -> tuple[np.ndarray, np.ndarray]:
        """The step between its 256 levels, and the level of zero."""
        low, high = self._ranges[activation]
        low, high = min(low, 0), max(high, 0)
        step = (high - low) / 255 or 1
        return np.array(step, np.float32), np.array(round(-low / step), np.uint8)

    def rounded(self, activation: str) -> str:
        if activation not in self._rounded:
            grid = [self._constant(part) for part in self.grid(activation)]
            levels = self._node("QuantizeLinear", activation, *grid)
            self._rounded[activation] = self._node("DequantizeLinear", levels, *grid)
        return self._rounded[activation]

    def stored(self, layer: Layer, weight: np.ndarray) -> str:
        steps = _steps(weight, layer.axis, STORED_LEVELS)
        levels = self._constant((weight / steps).round().astype(np.int8))
        floats = self._node("Cast", levels, to=onnx.TensorProto.FLOAT)
        return self._node("Mul", floats, self._constant(steps))

    def integers(
        self,
        layer: Layer,
        input_step: np.ndarray,
        weight: np.ndarray,
        bias: np.ndarray | None = None,
    ) -> list[str]:
        """The weight, and any bias, which is counted in the steps of the products."""
        steps = _steps(weight, layer.axis, INTEGER_LEVELS)
        if bias is None:
            return [self._dequantized(weight, steps, np.int8, layer.axis)]
        # A dead filter's steps are so small that its bias would overflow.
        steps = np.maximum(steps, (abs(bias) / input_step / BIAS_LEVELS).reshape(steps.shape))
        return [
            self._dequantized(weight, steps, np.int8, layer.axis),
            self._dequantized(bias, input_step * steps.ravel(), np.int32, 0),
        ]

    def _dequantized(self, values: np.ndarray, steps: np.ndarray, dtype: type, axis: int) -> str:
        levels: np.ndarray = (values / steps).round().astype(dtype)
        parts = levels, steps.ravel(), np.zeros(steps.size, levels.dtype)
        return self._node("DequantizeLinear", *map(self._constant, parts), axis=axis)

    def _constant(self, values: np.ndarray) -> str:
        name = f"int8/constant{len(self.constants)}"
        self.constants[name] = numpy_helper.from_array(values, name)
        return name

    def _node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"int8/{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name


def _steps(weight: np.ndarray, axis: int, levels: int) -> np.ndarray:
    """One for each output channel, shaped to broadcast."""
    others = tuple(each for each in range(weight.ndim) if each != axis)
    return np.maximum(abs(weight).max(others, keepdims=True) / levels, TINY, dtype=np.float32)
