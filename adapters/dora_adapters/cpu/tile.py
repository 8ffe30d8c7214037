"""The one matrix product that all CPU kernels share: a few rows times one panel of columns.

Base weights, adapters and attention all go through it. The panel is read in its stored type and
widened in registers; arithmetic is float32. Each output is summed in the same order whatever
the number of rows, so a row's result does not depend on its neighbours in the batch.
"""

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


@cache
def tile_product(dtype: torch.dtype) -> Any:
    """The compiled product, for panels of `dtype`."""
    if dtype == torch.float16 and TRIPLE.startswith("x86") and "+f16c" not in FEATURES:
        raise RuntimeError("this processor cannot convert float16")
    size, is_brain = dtype.itemsize, dtype == torch.bfloat16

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
        ahead: Bytes,
        ahead_stride: int,
        pages: Words,
        page_stride: int,
    ) -> int:
        """out[r, :PANEL] = addend[r, :PANEL] + sum over k of x[r, k] * panel[k, :PANEL].

        rows <= ROWS, and `addend` may be null. Step k also prefetches `ahead[k * ahead_stride]`.
        With `pages`, each PANEL steps come from the next page, at `panel[page * page_stride]`.
        """
        left, right = (x, x_stride), (panel, panel_stride, pages, page_stride)
        result, early = (out, out_stride, addend, addend_stride), (ahead, ahead_stride)
        if is_brain:
            return int(_bfloat16_product(rows, depth, left, right, result, early))
        if size == 2:
            return int(_float16_product(rows, depth, left, right, result, early))
        return int(_float32_product(rows, depth, left, right, result, early))

    return compiled(product, str(dtype))


def _emit_product(dtype: torch.dtype, b: Any, rows: Any, depth: Any, *groups: Any) -> Any:
    """A branch for each number of rows, so that every accumulator has a register."""
    left, right, result, early = (cgutils.unpack_tuple(b, group) for group in groups)
    done = b.append_basic_block("done")
    switch = b.switch(rows, done)
    for count in range(1, ROWS + 1):
        block = b.append_basic_block(f"rows{count}")
        switch.add_case(I64(count), block)
        b.position_at_end(block)
        sums = _emit_sums(b, dtype, count, depth, *left, *right, *early)
        _emit_store(b, dtype, sums, *result)
        b.branch(done)
    b.position_at_end(done)
    return I64(0)


def _emit_sums(b: Any, dtype: torch.dtype, rows: int, depth: Any, *operands: Any) -> list[Any]:
    x, x_stride, panel, panel_stride, pages, page_stride, ahead, ahead_stride = operands
    sums = [[cgutils.alloca_once_value(b, VECTOR(None)) for _ in range(2)] for _ in range(rows)]
    paged = cgutils.is_not_null(b, pages)
    run = b.select(paged, I64(PANEL), depth)
    page = b.select(paged, pages, cgutils.alloca_once_value(b, I64(0)))
    with cgutils.for_range_slice(b, I64(0), depth, run) as (first, index):
        start = b.gep(panel, [b.mul(b.load(b.gep(page, [index])), page_stride)])
        left = b.sub(depth, first)
        with cgutils.for_range(b, b.select(b.icmp_signed("<", left, run), left, run)) as step:
            k = b.add(first, step.index)
            early = b.gep(ahead, [b.mul(k, ahead_stride)])
            call_named(b, "llvm.prefetch.p0", ir.VoidType(), early, I32(0), I32(3), I32(1))
            halves = _load(b, dtype, b.gep(start, [b.mul(step.index, panel_stride)]))
            for row, pair in enumerate(sums):
                value = _splat(b, b.load(b.gep(x, [b.add(b.mul(I64(row), x_stride), k)])))
                for total, half in zip(pair, halves, strict=True):
                    name = f"llvm.fmuladd.v{LANES}f32"
                    b.store(call_named(b, name, VECTOR, value, half, b.load(total)), total)
    return [[b.load(total) for total in pair] for pair in sums]


def _load(b: Any, dtype: torch.dtype, at: Any) -> list[Any]:
    """PANEL elements as two float32 vectors. For bfloat16: the even and the odd elements."""
    if dtype == torch.bfloat16:
        words = ir.VectorType(I32, LANES)
        pairs = b.load(b.bitcast(at, words.as_pointer()), align=2)
        even, odd = b.shl(pairs, words([16] * LANES)), b.and_(pairs, words([-65536] * LANES))
        return [b.bitcast(even, VECTOR), b.bitcast(odd, VECTOR)]
    stored = VECTOR if dtype == torch.float32 else ir.VectorType(ir.HalfType(), LANES)
    at = b.bitcast(at, stored.as_pointer())
    return [b.fpext(b.load(b.gep(at, [I64(half)]), align=2), VECTOR) for half in range(2)]


def _emit_store(b: Any, dtype: torch.dtype, sums: list[Any], *result: Any) -> None:
    out, out_stride, addend, addend_stride = result
    wide = ir.VectorType(F32, PANEL)
    interleaved = [lane // 2 + lane % 2 * LANES for lane in range(PANEL)]
    order = ir.VectorType(I32, PANEL)(interleaved if dtype == torch.bfloat16 else [*range(PANEL)])
    # Without an addend, every row adds the same zeros.
    given = cgutils.is_not_null(b, addend)
    zeros = cgutils.global_constant(b, "tile_zeros", wide(None))
    addend = b.select(given, addend, b.bitcast(zeros, addend.type))
    addend_stride = b.select(given, addend_stride, I64(0))

    def row_of(matrix: Any, stride: Any, row: int) -> Any:
        return b.bitcast(b.gep(matrix, [b.mul(I64(row), stride)]), wide.as_pointer())

    for row, (first, second) in enumerate(sums):
        extra = b.load(row_of(addend, addend_stride, row), align=4)
        total = b.fadd(b.shuffle_vector(first, second, order), extra)
        b.store(total, row_of(out, out_stride, row), align=4)


def _splat(b: Any, value: Any) -> Any:
    single = b.insert_element(VECTOR(ir.Undefined), value, I32(0))
    return b.shuffle_vector(single, single, ir.VectorType(I32, LANES)(None))


_float32_product = primitive(types.int64, partial(_emit_product, torch.float32))
_float16_product = primitive(types.int64, partial(_emit_product, torch.float16))
_bfloat16_product = primitive(types.int64, partial(_emit_product, torch.bfloat16))
