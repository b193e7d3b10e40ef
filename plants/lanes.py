"""Batched simulation: one scalar function, mapped over lanes in a loop that LLVM vectorizes.

A batch is a structure of arrays: shape (fields, LANE_COUNT), with one lane per column. Vector
instructions round as scalar ones do, so a lane's result is bit-identical to the scalar function's.
"""

import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable
from numpy.typing import DTypeLike, NDArray

from plants.arrays import Floats, Ints
from plants.jit import inlined, kernel, to_unsigned
from plants.protocol import LaneStepFunction, StepFunction

LANE_COUNT = 32
_ALIGNMENT_BYTES = 64


def allocate_lanes(*shape: int, dtype: DTypeLike = np.float64) -> NDArray[Any]:
    """Return zeros of shape (*shape, LANE_COUNT), aligned and padded to whole cache lines."""
    buffer = np.zeros(
        math.prod(shape) * LANE_COUNT * np.dtype(dtype).itemsize + _ALIGNMENT_BYTES, np.uint8
    )
    offset = -ctypes.addressof(ctypes.c_char.from_buffer(buffer)) % _ALIGNMENT_BYTES
    return np.ndarray((*shape, LANE_COUNT), dtype, buffer, offset)


@kernel
def load_lane(lanes: Floats, lane: int, values: Floats) -> None:
    """Copy `values` to one column of `lanes`."""
    for field in range(len(values)):
        lanes[field, to_unsigned(lane)] = values[field]


@inlined
def has_nonzero(flags: Ints, lane_count: int) -> bool:
    """Return whether any of the first `lane_count` flags is nonzero, without branching."""
    union = 0
    for lane in range(lane_count):
        union |= flags[lane]
    return union != 0


def map_lanes(
    function: Callable[..., Any],
    lane_count: int,
    shared: tuple[Any, ...],
    inputs: tuple[NDArray[Any], ...],
    outputs: tuple[NDArray[Any], ...],
) -> None:
    """Call ``function(*shared, *inputs[..., lane])`` and store its results in ``outputs[lane]``.

    In a kernel, the iterations are declared independent, as by OpenMP's ``simd`` directive. The
    loop is vectorized if every callee is `inlined`, returns a tuple from one statement only, and
    has only loops with a constant trip count. Otherwise it is scalar code, with the same result.

    Parameters
    ----------
    function : kernel
        It may write only to its own lane. It returns one value per output.
    lane_count : int
        The number of leading lanes to process, at most `LANE_COUNT`.
    shared : tuple
        Arguments that are the same for all lanes.
    inputs : tuple of ndarray
        Shape (LANE_COUNT,) passes a scalar, and (fields, LANE_COUNT) a writable view of a column.
    outputs : tuple of ndarray, shape (LANE_COUNT,)
    """
    for lane in range(lane_count):
        results = function(*shared, *(array.T[lane] for array in inputs))
        for output, result in zip(outputs, np.atleast_1d(results), strict=False):
            output[lane] = result


def copy_to_stack(values: Floats, count: int, start: int = 0) -> Floats:
    """Return a contiguous copy of `count` values from `start`. Both are compile-time constants.

    In a kernel the copy is on the stack, so it must not be returned. LLVM keeps it in registers,
    and moves reads and tests of its entries out of a lane loop.
    """
    return values[start : start + count].copy()


def view_as_lane(values: Floats) -> Floats:
    """Return a contiguous array with a lane's type, so that its callees are compiled only once."""
    return values


@functools.lru_cache(maxsize=64)
def compile_lane_step(step: StepFunction) -> LaneStepFunction:
    """Compile an `inlined` scalar step for a batch. The step receives strided views."""

    @kernel
    def step_lanes(
        parameters: Floats,
        states: Floats,
        actions: Ints,
        disturbances: Floats,
        rewards: Floats,
        done_flags: Ints,
        lane_count: int,
    ) -> None:
        inputs = states, actions, disturbances
        map_lanes(step, lane_count, (parameters,), inputs, (rewards, done_flags))

    return step_lanes


@functools.lru_cache(maxsize=64)
def compile_copying_lane_step(
    step: StepFunction, parameter_count: int, state_size: int, disturbance_size: int
) -> LaneStepFunction:
    """Compile a user's step for a batch. The step receives contiguous copies.

    Its compiled code is reused, with its bounds checks. The array lengths are constants, so LLVM
    removes the copies and each check of a constant index.
    """

    @inlined
    def step_copy(
        parameters: Floats, state: Floats, action: int, disturbance: Floats
    ) -> tuple[float, int]:
        state_copy = copy_to_stack(state, state_size)
        disturbance_copy = copy_to_stack(disturbance, disturbance_size)
        result = step(
            _set_length(parameters, parameter_count), state_copy, action, disturbance_copy
        )
        _copy_entries(state_copy, state, state_size)
        return result

    return compile_lane_step(step_copy)


def _set_length(values: Floats, count: int) -> Floats:
    return values[:count]


def _copy_entries(source: Floats, destination: Floats, count: int) -> None:
    destination[:count] = source[:count]


def _build_view(
    context: Any, builder: Any, view_type: Any, data: Any, length: Any, stride: int
) -> Any:
    """Return a one-dimensional array that does not own `data`. `stride` counts items."""
    item_size = context.get_abi_sizeof(context.get_data_type(view_type.dtype))
    view = context.make_array(view_type)(context, builder)
    shape, strides = [length], [cgutils.intp_t(stride * item_size)]
    context.populate_array(
        view, data=data, shape=shape, strides=strides, itemsize=item_size, meminfo=None
    )
    return view._getvalue()


def _get_lane_type(array_type: Any) -> Any:
    return array_type.dtype if array_type.ndim == 1 else types.Array(array_type.dtype, 1, "A")


def _compile_callee(function_type: Any, shared: Any, inputs: Any) -> Any:
    """Compile a lane function on its own, so that its optimized code can be inspected."""
    arguments = *map(types.unliteral, shared), *map(_get_lane_type, inputs)
    function_type.dispatcher.compile(arguments)
    return function_type.dispatcher.overloads[arguments]


@type_callable(map_lanes)
def _type_map_lanes(typing_context: Any) -> Any:
    def infer_type(function: Any, lane_count: Any, shared: Any, inputs: Any, outputs: Any) -> Any:
        is_contiguous = all(array.layout == "C" for array in (*inputs, *outputs))
        if is_contiguous and _compile_callee(function, shared, inputs):
            return types.none
        return None

    return infer_type


@lower_builtin(map_lanes, types.Dispatcher, types.Integer, *[types.BaseTuple] * 3)
def _lower_map_lanes(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    function_type, count_type, shared_types, input_types, output_types = signature.args
    callee = _compile_callee(function_type, shared_types, input_types)
    context.add_linking_libs([callee.library])
    shared, inputs, outputs = (cgutils.unpack_tuple(builder, value) for value in arguments[2:])
    input_arrays, output_arrays = (
        [
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(*pair, strict=True)
        ]
        for pair in ((input_types, inputs), (output_types, outputs))
    )
    lane_count = context.cast(builder, arguments[1], count_type, types.intp)
    first_block_index = len(builder.function.blocks)
    with cgutils.for_range(builder, lane_count) as loop:
        values = list(shared)
        for kind, array in zip(input_types, input_arrays, strict=True):
            pointer = builder.gep(array.data, [loop.index], inbounds=True)
            if kind.ndim == 1:
                values.append(context.unpack_value(builder, kind.dtype, pointer))
            else:
                length, view_type = builder.extract_value(array.shape, 0), _get_lane_type(kind)
                values.append(_build_view(context, builder, view_type, pointer, length, LANE_COUNT))
        result = context.call_internal(builder, callee.fndesc, callee.signature, values)
        results = [(result, callee.signature.return_type)]
        if len(outputs) > 1:
            results = [*zip(cgutils.unpack_tuple(builder, result), results[0][1], strict=True)]
        for kind, array, (value, value_type) in zip(
            output_types, output_arrays, results, strict=False
        ):
            pointer = builder.gep(array.data, [loop.index], inbounds=True)
            value = context.cast(builder, value, value_type, kind.dtype)
            context.pack_value(builder, kind.dtype, value, pointer)
        latch = builder.block
    # All iterations would share a callee's stack array, so LLVM must then analyze the dependences.
    callee_code = callee.library._get_module_for_linking().get_function(
        callee.fndesc.llvm_func_name
    )
    if " alloca " not in str(callee_code):
        _annotate_parallel_loop(builder.module, builder.function.blocks[first_block_index:], latch)
    return context.get_dummy_value()


class _DistinctNode(ir.MDValue):  # type: ignore[misc]
    """A distinct metadata node, which llvmlite cannot create. A loop's node refers to itself."""

    def __init__(self, module: Any, operands: list[Any]) -> None:
        super().__init__(module, operands, name=str(len(module.metadata)))
        if operands:
            self.operands = (self, *operands)

    def descr(self, buffer: list[str]) -> None:
        buffer.append("distinct ")
        super().descr(buffer)

    __eq__, __hash__ = object.__eq__, object.__hash__


def _annotate_parallel_loop(module: Any, blocks: list[Any], latch: Any) -> None:
    """Declare that a loop's iterations do not alias. Inlined calls inherit the access group."""
    access_group = _DistinctNode(module, [])
    for block in blocks:
        for instruction in block.instructions:
            if isinstance(instruction, ir.CallInstr | ir.LoadInstr | ir.StoreInstr):
                instruction.set_metadata("llvm.access.group", access_group)
    # With a `vectorize.width` hint, LLVM would print a remark for each loop that stays scalar.
    hints = (
        ["llvm.loop.parallel_accesses", access_group],
        ["llvm.loop.interleave.count", cgutils.int32_t(1)],
        ["llvm.loop.unroll.disable"],
    )
    nodes = [module.add_metadata(hint) for hint in hints]
    latch.terminator.set_metadata("llvm.loop", _DistinctNode(module, nodes))


@type_callable(view_as_lane)
def _type_view_as_lane(typing_context: Any) -> Any:
    return lambda values: values.copy(layout="A") if values.layout == "C" else None


@lower_builtin(view_as_lane, types.Array)
def _lower_view_as_lane(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return _build_view(context, builder, signature.return_type, array.data, array.nitems, 1)


@type_callable(_set_length)
@type_callable(copy_to_stack)
def _type_fixed_length_array(typing_context: Any) -> Any:
    def infer_type(values: Any, count: Any, start: Any = None) -> Any:
        return types.Array(values.dtype, 1, "C") if isinstance(count, types.Literal) else None

    return infer_type


@type_callable(_copy_entries)
def _type_copy_entries(typing_context: Any) -> Any:
    return lambda source, destination, count: (
        types.none if isinstance(count, types.Literal) else None
    )


def _emit_copy(context: Any, builder: Any, source: Any, destination: Any, indices: range) -> None:
    """Copy `indices` of one (type, value) array to the start of another.

    The copy is unrolled, because LLVM would vectorize a loop, which blocks an enclosing lane loop.
    """

    def get_pointer(typed_value: Any, index: int) -> Any:
        kind, value = typed_value
        array = context.make_array(kind)(context, builder, value)
        return cgutils.get_item_pointer(context, builder, kind, array, [cgutils.intp_t(index)])

    for offset, index in enumerate(indices):
        builder.store(builder.load(get_pointer(source, index)), get_pointer(destination, offset))


@lower_builtin(_copy_entries, types.Array, types.Array, types.IntegerLiteral)
def _lower_copy_entries(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    source, destination, (count_type, _) = zip(signature.args, arguments, strict=True)
    _emit_copy(context, builder, source, destination, range(count_type.literal_value))
    return context.get_dummy_value()


@lower_builtin(copy_to_stack, types.Array, types.VarArg(types.IntegerLiteral))
def _lower_copy_to_stack(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    count, start, *_ = *(literal.literal_value for literal in signature.args[1:]), 0
    source, copy_type = (signature.args[0], arguments[0]), signature.return_type
    data = cgutils.alloca_once(builder, context.get_data_type(copy_type.dtype), size=count)
    copy = _build_view(context, builder, copy_type, data, cgutils.intp_t(count), 1)
    _emit_copy(context, builder, source, (copy_type, copy), range(start, start + count))
    return copy


@lower_builtin(_set_length, types.Array, types.IntegerLiteral)
def _lower_set_length(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    length = cgutils.intp_t(signature.args[1].literal_value)
    return _build_view(context, builder, signature.return_type, data, length, 1)
