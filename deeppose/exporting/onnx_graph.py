"""Conversion of a traced JAX program to an ONNX graph, one primitive at a time.

It covers the primitives that cascades use. jax2onnx cannot replace it yet: version 0.20.0 requires
Orbax below 0.11.37, where this package needs 0.12, and fails an assertion on a cascade's `gather`.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend import core
from onnx import ModelProto, helper, numpy_helper

from deeppose.errors import ModelError

OPSET, IR_VERSION = 18, 8

Shape = tuple[int, ...]

# JAX primitives by how they are converted.
_SAME_NAME_PRIMITIVES = (
    "abs add ceil cos div erf exp floor log max min mul neg not or pow sign sin sqrt sub tanh"
)
_ELEMENTWISE_OPS = {name: name.capitalize() for name in _SAME_NAME_PRIMITIVES.split()} | {
    "logistic": "Sigmoid",
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}
_REDUCTION_OPS = {
    f"reduce_{name}": f"Reduce{name.title()}" for name in ("sum", "max", "min", "prod")
}
_IDENTITY_PRIMITIVES = ("copy", "optimization_barrier", "stop_gradient", "xla_metadata_value")
_CALL_PRIMITIVES = ("jit", "checkpoint", "remat2", "custom_jvp_call", "custom_vjp_call")


def convert_to_onnx(
    program: core.ClosedJaxpr, input_names: Sequence[str], output_names: Sequence[str]
) -> ModelProto:
    """Return an ONNX model that computes `program`, with the given names for its tensors."""
    builder = _GraphBuilder()
    for result, name in zip(builder.add_jaxpr(program, input_names), output_names, strict=True):
        builder.nodes.append(helper.make_node("Identity", [result], [name]))
    graph = helper.make_graph(
        builder.nodes,
        "deeppose",
        inputs=list(map(_make_value_info, input_names, program.in_avals)),
        outputs=list(map(_make_value_info, output_names, program.out_avals)),
        initializer=builder.constants,
    )
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION
    )


class _GraphBuilder:
    """An ONNX graph under construction. Its methods take and return tensor names."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self._names = (f"t{index}" for index in itertools.count())

    def add_constant(self, value: Any, dtype: Any = np.int64) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), next(self._names)))
        return self.constants[-1].name

    def add_node(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node with one output. An input that is not a name becomes an int64 constant."""
        names = [item if isinstance(item, str) else self.add_constant(item) for item in inputs]
        self.nodes.append(helper.make_node(op_type, names, [next(self._names)], **attributes))
        return self.nodes[-1].output[0]

    def add_cast(self, tensor: str, dtype: Any) -> str:
        return self.add_node("Cast", tensor, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def add_jaxpr(self, program: Any, inputs: Sequence[str]) -> list[str]:
        """Inline an open or closed jaxpr, and return its outputs."""
        jaxpr = getattr(program, "jaxpr", program)
        constants = [self.add_constant(value, None) for value in getattr(program, "consts", ())]
        names = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

        def resolve_variable(variable: Any) -> str:
            is_literal = isinstance(variable, core.Literal)
            return (
                self.add_constant(variable.val, variable.aval.dtype)
                if is_literal
                else names[variable]
            )

        for equation in jaxpr.eqns:
            results = self.add_equation(equation, list(map(resolve_variable, equation.invars)))
            results = [results] if isinstance(results, str) else results
            names.update(zip(equation.outvars, results, strict=True))
        return list(map(resolve_variable, jaxpr.outvars))

    def add_equation(self, equation: Any, inputs: list[str]) -> str | list[str]:
        """Add the nodes for one application of a JAX primitive."""
        name, params, node = equation.primitive.name, equation.params, self.add_node
        shapes, output = (
            [variable.aval.shape for variable in equation.invars],
            equation.outvars[0].aval,
        )
        match name:
            case _ if name in _ELEMENTWISE_OPS:
                return node(_ELEMENTWISE_OPS[name], *inputs)
            case _ if name in _IDENTITY_PRIMITIVES:
                return inputs
            case _ if name in _CALL_PRIMITIVES:
                return self.add_jaxpr(params.get("jaxpr") or params["call_jaxpr"], inputs)
            case _ if name in _REDUCTION_OPS:
                return node(
                    _REDUCTION_OPS[name],
                    *inputs,
                    params["axes"],
                    keepdims=0,
                    noop_with_empty_axes=1,
                )
            case "convert_element_type":
                return self.add_cast(inputs[0], output.dtype)
            case "ne":
                return node("Not", node("Equal", *inputs))
            case "and":
                return node("And" if output.dtype == bool else "BitwiseAnd", *inputs)
            case "rem":
                return node("Mod", *inputs, fmod=1)
            case "square" | "integer_pow":
                return node("Pow", *inputs, self.add_constant(params.get("y", 2), output.dtype))
            case "rsqrt":
                return node("Reciprocal", node("Sqrt", *inputs))
            case "log2":
                return node("Div", node("Log", *inputs), self.add_constant(np.log(2), output.dtype))
            case "log1p":
                return node("Log", node("Add", *inputs, self.add_constant(1, output.dtype)))
            case "is_finite":
                return node("Less", node("Abs", *inputs), self.add_constant(np.inf, np.float32))
            case "shift_right_arithmetic":  # of packed pixels, which are never negative
                unsigned = (self.add_cast(tensor, np.uint32) for tensor in inputs)
                return self.add_cast(node("BitShift", *unsigned, direction="RIGHT"), output.dtype)
            case "select_n":
                return node("Where", inputs[0], inputs[2], inputs[1])
            case "reshape" | "squeeze":
                return node("Reshape", *inputs, output.shape)
            case "transpose":
                return node("Transpose", *inputs, perm=params["permutation"])
            case "broadcast_in_dim":
                shape = _expand_shape(shapes[0], params["broadcast_dimensions"], output.ndim)
                return node("Expand", node("Reshape", *inputs, shape), output.shape)
            case "iota":
                indices = node("Range", 0, output.shape[axis := params["dimension"]], 1)
                indices = node("Reshape", indices, _expand_shape([-1], [axis], output.ndim))
                return node("Expand", self.add_cast(indices, output.dtype), output.shape)
            case "slice":
                bounds = params["start_indices"], params["limit_indices"]
                return node(
                    "Slice",
                    *inputs,
                    *bounds,
                    range(output.ndim),
                    params["strides"] or [1] * output.ndim,
                )
            case "concatenate":
                return node("Concat", *inputs, axis=params["dimension"])
            case "stack":
                axis = params["axis"]
                return node("Concat", *(node("Unsqueeze", x, [axis]) for x in inputs), axis=axis)
            case "unstack":
                return [
                    node("Gather", *inputs, index, axis=params["axis"])
                    for index in range(len(equation.outvars))
                ]
            case "pad":
                return self.add_pad(inputs, shapes[0], params["padding_config"])
            case "argmax":
                return self.add_cast(
                    node("ArgMax", *inputs, axis=params["axes"][0], keepdims=0), output.dtype
                )
            case "top_k":
                values = node("TopK", *inputs, [params["k"]])
                self.nodes[-1].output.append(indices := next(self._names))
                return [values, self.add_cast(indices, np.int32)]
            case "dot_general":
                product = self.add_matmul(inputs, shapes, params["dimension_numbers"])
                return node("Reshape", product, output.shape)
            case "gather":
                return self.add_gather(inputs, shapes, output.shape, params)
            case "conv_general_dilated" | "reduce_window_max":
                return self.add_window_op(name, inputs, params)
        raise ModelError(f"the JAX primitive '{name}' cannot be converted to ONNX; export to .jax")

    def add_pad(self, inputs: list[str], shape: Shape, padding_config: Any) -> str:
        """Pad a tensor. ONNX has no interior padding, so that pads a unit axis after each axis."""
        (tensor, value), (low, high, interior) = inputs, np.transpose(padding_config)
        if interior.any():
            tensor = self.add_node("Reshape", tensor, np.c_[shape, np.ones(len(shape))].ravel())
            tensor = self.add_node(
                "Pad",
                tensor,
                np.r_[0 * low, 0 * high, np.c_[0 * interior, interior].ravel()],
                value,
            )
            tensor, high = self.add_node("Reshape", tensor, shape * (interior + 1)), high - interior
        return self.add_node("Pad", tensor, np.r_[low, high], value)

    def add_matmul(self, inputs: list[str], shapes: list[Shape], dimension_numbers: Any) -> str:
        """Multiply operands reshaped to (batch, free, contracted) and (batch, contracted, free)."""
        operands = []
        for is_right, tensor, shape, contracted, batch in zip(
            (False, True), inputs, shapes, *dimension_numbers, strict=True
        ):
            free = [axis for axis in range(len(shape)) if axis not in (*contracted, *batch)]
            groups = [batch] * bool(batch) + (
                [contracted, free] if is_right else [free, contracted]
            )
            permutation = [int(axis) for group in groups for axis in group]
            sizes = [np.prod([shape[axis] for axis in group]) for group in groups]
            operands.append(
                self.add_node(
                    "Reshape", self.add_node("Transpose", tensor, perm=permutation), sizes
                )
            )
        return self.add_node("MatMul", *operands)

    def add_gather(
        self, inputs: list[str], shapes: list[Shape], output_shape: Shape, params: Any
    ) -> str:
        """Gather by index into the flattened operand, with start indices clipped to its bounds."""
        (shape, index_shape), dims, node = shapes, params["dimension_numbers"], self.add_node
        strides, rank = np.cumprod([1, *shape[:0:-1]])[::-1], len(output_shape)
        indexed_axes = list(dims.start_index_map)
        max_starts = np.subtract(shape, params["slice_sizes"])[indexed_axes]
        starts = node("Min", node("Max", self.add_cast(inputs[1], np.int64), 0), max_starts)
        indices = node("ReduceSum", node("Mul", starts, strides[indexed_axes]), [-1], keepdims=0)
        batch_axes = [axis for axis in range(rank) if axis not in dims.offset_dims]
        indices = node("Reshape", indices, _expand_shape(index_shape[:-1], batch_axes, rank))

        # Each offset axis and each batching axis of the output steps along one axis of the operand.
        removed_axes = (*dims.collapsed_slice_dims, *dims.operand_batching_dims)
        sliced_axes = [axis for axis in range(len(shape)) if axis not in removed_axes]
        output_axes = [
            *dims.offset_dims,
            *(batch_axes[i] for i in dims.start_indices_batching_dims),
        ]
        for axis, operand_axis in zip(
            output_axes, [*sliced_axes, *dims.operand_batching_dims], strict=True
        ):
            offsets = np.arange(output_shape[axis]) * strides[operand_axis]
            indices = node("Add", indices, offsets.reshape(_expand_shape([-1], [axis], rank)))
        return node("Gather", node("Reshape", inputs[0], [-1]), indices)

    def add_window_op(self, primitive_name: str, inputs: list[str], params: Any) -> str:
        """Add a convolution or a max pool of NHWC images, which ONNX requires as NCHW."""
        images = self.add_node("Transpose", inputs[0], perm=[0, 3, 1, 2])
        if primitive_name == "reduce_window_max":
            result = self.add_node(
                "MaxPool",
                images,
                kernel_shape=params["window_dimensions"][1:3],
                strides=params["window_strides"][1:3],
                pads=np.ravel(params["padding"][1:3], "F").tolist(),
            )
        elif max(params["lhs_dilation"]) == 1 and len(params["window_strides"]) == 2:
            result = self.add_node(
                "Conv",
                images,
                self.add_node("Transpose", inputs[1], perm=[3, 2, 0, 1]),
                strides=params["window_strides"],
                pads=np.ravel(params["padding"], "F").tolist(),
                dilations=params["rhs_dilation"],
                group=params["feature_group_count"],
            )
        else:
            raise ModelError("only plain 2-D convolutions can be converted to ONNX; export to .jax")
        return self.add_node("Transpose", result, perm=[0, 2, 3, 1])


def _make_value_info(name: str, array_type: Any) -> Any:
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(array_type.dtype), array_type.shape
    )


def _expand_shape(sizes: Sequence[int], axes: Sequence[int], rank: int) -> list[int]:
    """Return a shape of length `rank`, with `sizes` at `axes` and 1 elsewhere."""
    return [sizes[axes.index(axis)] if axis in axes else 1 for axis in range(rank)]
