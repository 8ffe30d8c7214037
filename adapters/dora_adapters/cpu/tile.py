"""The one matrix product that all CPU kernels share: a few rows times one panel of columns.

Base weights, adapters and attention all go through it. The panel is read in its stored type, and
sums are float32. Each output is summed in the same order whatever the number of rows, so a row's
result does not depend on its neighbours in the batch.
"""

import itertools
from functools import cache, partial
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target

from dora_adapters.cpu.primitives import (
    F32,
    I32,
    I64,
    Bytes,
    Floats,
    Words,
    call_named,
    compiled,
    primitive,
)

TRIPLE, _, _features = cpu_target.target_context.codegen().magic_tuple()
FEATURES = frozenset(_features.split(","))
# The accumulators, two vectors for each row, fill three quarters of the vector registers.
LANES, ROWS = (16, 12) if "+avx512f" in FEATURES else (8, 6)
PANEL = 2 * LANES
VECTOR = ir.VectorType(F32, LANES)
# AVX-512 BF16 multiplies two neighbouring bfloat16 values at once, for twice float32's rate. With
# such pairs as the elements of both operands, all layouts and loops are those of float32.
PAIRS, MULTIPLIES_PAIRS = torch.int32, "+avx512bf16" in FEATURES


class _BrainFloat(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


_BRAIN_VECTOR = ir.VectorType(_BrainFloat(), 32)


@cache
def tile_product(dtype: torch.dtype) -> Any:
    """The compiled product, for panels of `dtype`."""
    if dtype == torch.float16 and TRIPLE.startswith("x86") and "+f16c" not in FEATURES:
        raise RuntimeError("this processor cannot convert float16")
    size, is_brain, is_paired = dtype.itemsize, dtype == torch.bfloat16, dtype == PAIRS

    def product(
        rows: int,
        depth: int,
        x: Floats,
        x_stride: int,
        panel: Bytes,
        panel_stride: int,
        out: Floats,
        out_stride: int,
        addend: Floats,
        addend_stride: int,
        gain: Floats,
        ahead: Bytes,
        ahead_stride: int,
        pages: Words,
        page_stride: int,
    ) -> int:
        """out[r, c] = gain[c] * (addend[r, c] + sum over k of x[r, k] * panel[k, c]), c < PANEL.

        rows <= ROWS; `addend` and `gain` may be null. Columns past a narrow panel's own are left
        undefined. Step k also prefetches from `ahead[k * ahead_stride]`.
        With `pages`, each PANEL steps come from the next page, at `panel[page * page_stride]`.
        """
        left, right = (x, x_stride), (panel, panel_stride, pages, page_stride)
        result, early = (out, out_stride, addend, addend_stride, gain), (ahead, ahead_stride)
        if is_paired:
            return int(_paired_product(rows, depth, left, right, result, early))
        if is_brain:
            return int(_bfloat16_product(rows, depth, left, right, result, early))
        if size == 2:
            return int(_float16_product(rows, depth, left, right, result, early))
        return int(_float32_product(rows, depth, left, right, result, early))

    return compiled(product, str(dtype))


def _emit_product(dtype: torch.dtype, b: Any, rows: Any, depth: Any, *groups: Any) -> Any:
    """A branch for each shape, so that every accumulator has a register."""
    left, right, result, early = (cgutils.unpack_tuple(b, group) for group in groups)
    done = b.append_basic_block("done")
    # A's panel is often one vector wide. Half of the work is then left out.
    widths = (1, 2) if dtype.itemsize == 4 else (2,)
    is_narrow = b.icmp_signed("<=", right[1], I64(4 * LANES))
    switch = b.switch(b.add(rows, b.select(is_narrow, I64(ROWS * widths[0]), I64(ROWS * 2))), done)
    for vectors, count in itertools.product(widths, range(1, ROWS + 1)):
        block = b.append_basic_block(f"rows{count}by{vectors}")
        switch.add_case(I64(count + ROWS * vectors), block)
        b.position_at_end(block)
        sums = _emit_sums(b, dtype, count, vectors, depth, *left, *right, *early)
        _emit_store(b, dtype, sums, *result)
        b.branch(done)
    b.position_at_end(done)
    return I64(0)


def _emit_sums(
    b: Any, dtype: torch.dtype, rows: int, vectors: int, depth: Any, *operands: Any
) -> list[Any]:
    x, x_stride, panel, panel_stride, pages, page_stride, ahead, ahead_stride = operands
    zero = partial(cgutils.alloca_once_value, b, VECTOR(None))
    sums = [[zero() for _ in range(vectors)] for _ in range(rows)]
    paged = cgutils.is_not_null(b, pages)
    run = b.select(paged, I64(PANEL), depth)
    page = b.select(paged, pages, cgutils.alloca_once_value(b, I64(0)))
    with cgutils.for_range_slice(b, I64(0), depth, run) as (first, index):
        start = b.gep(panel, [b.mul(b.load(b.gep(page, [index])), page_stride)])
        left = b.sub(depth, first)
        with cgutils.for_range(b, b.select(b.icmp_signed("<", left, run), left, run)) as step:
            k = b.add(first, step.index)
            for line in range(0, vectors * LANES * dtype.itemsize, 64):
                early = b.gep(ahead, [b.add(b.mul(k, ahead_stride), I64(line))])
                call_named(b, "llvm.prefetch.p0", ir.VoidType(), early, I32(0), I32(3), I32(1))
            halves = _load(b, dtype, b.gep(start, [b.mul(step.index, panel_stride)]))
            for row, pair in enumerate(sums):
                value = _splat(b, b.load(b.gep(x, [b.add(b.mul(I64(row), x_stride), k)])))
                for total, half in zip(pair, halves, strict=False):
                    b.store(_multiply_add(b, dtype, value, half, b.load(total)), total)
            last_block = b.block
        _keep_rolled(last_block.terminator)
    return [[b.load(total) for total in pair] for pair in sums]


def _keep_rolled(back_edge: Any) -> None:
    """LLVM would unroll the loop, run out of registers and so halve its speed."""
    module = back_edge.module
    hint = module.add_metadata(["llvm.loop.unroll.disable"])
    loop = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = loop, hint  # A loop's node starts with itself.
    back_edge.set_metadata("llvm.loop", loop)


def _multiply_add(b: Any, dtype: torch.dtype, x: Any, y: Any, total: Any) -> Any:
    if dtype != PAIRS:
        return call_named(b, f"llvm.fmuladd.v{LANES}f32", VECTOR, x, y, total)
    x, y = (b.bitcast(pairs, _BRAIN_VECTOR) for pairs in (x, y))
    return call_named(b, "llvm.x86.avx512bf16.dpbf16ps.512", VECTOR, total, y, x)


def _load(b: Any, dtype: torch.dtype, at: Any) -> list[Any]:
    """PANEL elements as two float32 vectors. For bfloat16: the even and the odd elements."""
    if dtype == torch.bfloat16:
        words = ir.VectorType(I32, LANES)
        pairs = b.load(b.bitcast(at, words.as_pointer()), align=2)
        even, odd = b.shl(pairs, words([16] * LANES)), b.and_(pairs, words([-65536] * LANES))
        return [b.bitcast(even, VECTOR), b.bitcast(odd, VECTOR)]
    stored = VECTOR if dtype.itemsize == 4 else ir.VectorType(ir.HalfType(), LANES)
    at = b.bitcast(at, stored.as_pointer())
    return [b.fpext(b.load(b.gep(at, [I64(half)]), align=2), VECTOR) for half in range(2)]


def _emit_store(b: Any, dtype: torch.dtype, sums: list[Any], *result: Any) -> None:
    out, out_stride, addend, addend_stride, gain = result
    columns = range(len(sums[0]) * LANES)
    wide = ir.VectorType(F32, len(columns))
    lanes = [c // 2 + c % 2 * LANES if dtype == torch.bfloat16 else c for c in columns]
    order = ir.VectorType(I32, len(columns))(lanes)

    def or_constant(given: Any, value: float) -> Any:
        row = cgutils.global_constant(b, "tile_row", wide([value] * len(columns)))
        return b.select(cgutils.is_not_null(b, given), given, b.bitcast(row, given.type))

    def row_of(matrix: Any, stride: Any, row: int) -> Any:
        return b.bitcast(b.gep(matrix, [b.mul(I64(row), stride)]), wide.as_pointer())

    addend_stride = b.select(cgutils.is_not_null(b, addend), addend_stride, I64(0))
    addend, factor = (
        or_constant(addend, 0),
        b.load(row_of(or_constant(gain, 1), I64(0), 0), align=4),
    )
    for row, vectors in enumerate(sums):
        extra = b.load(row_of(addend, addend_stride, row), align=4)
        total = b.fmul(factor, b.fadd(b.shuffle_vector(vectors[0], vectors[-1], order), extra))
        b.store(total, row_of(out, out_stride, row), align=4)


def _splat(b: Any, value: Any) -> Any:
    single = b.insert_element(VECTOR(ir.Undefined), value, I32(0))
    return b.shuffle_vector(single, single, ir.VectorType(I32, LANES)(None))


_paired_product = primitive(types.int64, partial(_emit_product, PAIRS))
_float32_product = primitive(types.int64, partial(_emit_product, torch.float32))
_float16_product = primitive(types.int64, partial(_emit_product, torch.float16))
_bfloat16_product = primitive(types.int64, partial(_emit_product, torch.bfloat16))
