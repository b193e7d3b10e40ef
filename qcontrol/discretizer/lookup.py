"""Compiled bucket look-up, on a grid that is packed into one array (its layout)."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable

from plants.arrays import Floats, Ints
from plants.jit import INT_VECTOR, VECTOR, inlined, kernel, to_unsigned
from plants.lanes import LANE_COUNT

# The layout has one row per axis: the bucket count, the scale and the edges.
# The scale is buckets per unit on a uniform axis, and otherwise zero.
_COUNT, _SCALE, _EDGES = 0, 1, 2
_SCAN_LENGTH = 16
_MAX_LANE_SCAN_LENGTH = 48  # above this bucket count, a scalar search beats a vectorized scan
_EDGE_TOLERANCE = 1e-6  # the tolerance on a uniform axis's edges, as a fraction of the bucket width


def build_layout(edges: Sequence[Floats]) -> Floats:
    """Pack the edges of each axis into a layout."""
    layout = np.zeros((len(edges), _EDGES + max(map(len, edges))))
    for row, axis_edges in zip(layout, edges, strict=True):
        row[_COUNT], row[_SCALE] = len(axis_edges) - 1, _compute_uniform_scale(axis_edges)
        row[_EDGES : _EDGES + len(axis_edges)] = axis_edges
    return layout


def get_edges(layout: Floats, axis: int) -> Floats:
    """Return the edges of one axis of a layout."""
    return layout[axis, _EDGES : _EDGES + int(layout[axis, _COUNT]) + 1]


def _compute_uniform_scale(edges: Floats) -> float:
    with np.errstate(all="ignore"):
        scale = (len(edges) - 1) / (edges[-1] - edges[0])
        is_uniform = (
            np.abs((edges - edges[0]) * scale - np.arange(len(edges))).max() < _EDGE_TOLERANCE / 2
        )
    return float(scale) if is_uniform else 0.0


@inlined
def find_bucket(layout: Floats, axis: int, value: float) -> int:
    """Return the bucket index of `value` on one axis, clipped to the first and last bucket."""
    bucket_count = int(layout[axis, _COUNT])
    if layout[axis, _SCALE]:
        offset = (value - layout[axis, _EDGES]) * layout[axis, _SCALE]
        estimate = int(min(offset, bucket_count - 1.0)) if offset > 0 else 0
        # Rounding error can put the estimate off by one bucket.
        if value < layout[axis, to_unsigned(_EDGES + estimate)]:
            return max(estimate - 1, 0)
        if value >= layout[axis, to_unsigned(_EDGES + estimate + 1)]:
            return min(estimate + 1, bucket_count - 1)
        return estimate
    first = 0
    while bucket_count > _SCAN_LENGTH:
        half = bucket_count // 2
        first += half * (value >= layout[axis, _EDGES + first + half])
        bucket_count -= half
    bucket_index = first
    for edge_index in range(
        first + 1, first + bucket_count
    ):  # a short scan avoids branch mispredictions
        bucket_index += value >= layout[axis, to_unsigned(_EDGES + edge_index)]
    return bucket_index


@inlined
def locate_state(layout: Floats, values: Floats) -> int:
    """Return the state index of the leading entries of `values`, or -1 if one is NaN."""
    state_index = 0
    for axis in range(len(layout)):
        if math.isnan(values[axis]):
            return -1
        state_index = state_index * int(layout[axis, _COUNT]) + find_bucket(
            layout, axis, values[axis]
        )
    return state_index


@inlined
def locate_lanes(layout: Floats, states: Floats, state_indices: Ints, lane_count: int) -> None:
    """Write the result of `locate_state` for each lane, but with any negative index for NaN."""
    for lane in range(LANE_COUNT):
        state_indices[lane] = 0
    for axis in range(len(layout)):
        bucket_count, values = int(layout[axis, _COUNT]), states[axis]
        if bucket_count <= _MAX_LANE_SCAN_LENGTH:
            _scan_edges(layout[axis], bucket_count, values, state_indices)
            continue
        for lane in range(lane_count):
            index = state_indices[lane] * bucket_count + find_bucket(layout, axis, values[lane])
            state_indices[lane] = -1 if math.isnan(values[lane]) else index


def _scan_edges(row: Floats, bucket_count: int, values: Floats, state_indices: Ints) -> None:
    """Append one axis to the state indices of all lanes, by counting the edges below each value."""
    inner_edges = row[_EDGES + 1 : _EDGES + bucket_count, np.newaxis]
    buckets = (values >= inner_edges).sum(axis=0)
    state_indices[:] = np.where(np.isnan(values), -1, state_indices * bucket_count + buckets)


@type_callable(_scan_edges)
def _type_scan_edges(typing_context: Any) -> Any:
    return lambda row, bucket_count, values, state_indices: types.none


@lower_builtin(_scan_edges, VECTOR, types.int64, VECTOR, INT_VECTOR)
def _lower_scan_edges(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    # Explicit vectors keep the counts in registers across the edges. LLVM vectorizes only an
    # innermost loop, which would load and store them for each edge.
    floats = ir.VectorType(ir.DoubleType(), LANE_COUNT)
    integers = ir.VectorType(cgutils.intp_t, LANE_COUNT)

    def get_data(index: int, item_type: Any) -> Any:
        array = context.make_array(signature.args[index])(context, builder, arguments[index])
        return builder.bitcast(array.data, item_type.as_pointer())

    def broadcast(value: Any, vector_type: Any) -> Any:
        vector = builder.insert_element(vector_type(None), value, cgutils.int32_t(0))
        return builder.shuffle_vector(
            vector, vector, ir.VectorType(cgutils.int32_t, LANE_COUNT)(None)
        )

    row, bucket_count = get_data(0, floats.element), arguments[1]
    values, pointer = builder.load(get_data(2, floats), align=8), get_data(3, integers)
    # AVX2 multiplies only 32-bit integers in one instruction.
    narrow = ir.VectorType(cgutils.int32_t, LANE_COUNT)
    factors = builder.load(pointer, align=8), broadcast(bucket_count, integers)
    scaled = builder.mul(
        *(builder.sext(builder.trunc(factor, narrow), integers) for factor in factors)
    )
    is_nan = builder.sext(builder.fcmp_unordered("uno", values, values), integers)
    indices = cgutils.alloca_once_value(builder, builder.or_(scaled, is_nan))
    with cgutils.for_range(builder, bucket_count, start=cgutils.intp_t(1)) as loop:
        edge = builder.load(builder.gep(row, [builder.add(loop.index, cgutils.intp_t(_EDGES))]))
        is_above = builder.fcmp_ordered(">=", values, broadcast(edge, floats))
        builder.store(builder.sub(builder.load(indices), builder.sext(is_above, integers)), indices)
    builder.store(builder.load(indices), pointer, align=8)
    return context.get_dummy_value()


@inlined
def count_clips(layout: Floats, values: Floats, clips: Ints) -> None:
    """Increment `clips`, shape (axes, 2), for each value below or above its axis's range."""
    for axis in range(len(layout)):
        if values[axis] < layout[axis, _EDGES]:
            clips[axis, 0] += 1
        elif values[axis] > layout[axis, to_unsigned(_EDGES + int(layout[axis, _COUNT]))]:
            clips[axis, 1] += 1


@inlined
def locate_and_count_clips(layout: Floats, values: Floats, clips: Ints) -> int:
    """Return the state index and count clipped values, in a single pass if all axes are uniform."""
    state_index, axis = 0, to_unsigned(0)
    while True:
        value, bucket_count = values[axis], layout[axis, _COUNT]
        offset = (value - layout[axis, _EDGES]) * layout[axis, _SCALE]
        # Near an edge, rounding error could change the bucket, so take the slow path.
        if not (
            0 < offset < bucket_count
            and _EDGE_TOLERANCE < offset - math.floor(offset) < 1 - _EDGE_TOLERANCE
        ):
            return _locate_and_count_clips_slow(layout, values, clips)
        state_index = state_index * int(bucket_count) + int(offset)
        axis += to_unsigned(1)
        if axis == to_unsigned(len(layout)):
            return state_index


@kernel
def _locate_and_count_clips_slow(layout: Floats, values: Floats, clips: Ints) -> int:
    count_clips(layout, values, clips)
    return locate_state(layout, values)


@kernel
def locate_rows(layout: Floats, rows: Floats, state_indices: Ints, clips: Ints) -> None:
    """Write the state index of each row to `state_indices`, and count clipped values."""
    for row in range(len(rows)):
        state_indices[row] = locate_and_count_clips(layout, rows[row], clips)
