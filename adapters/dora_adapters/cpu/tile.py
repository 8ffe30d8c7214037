"""The one matrix product that all CPU kernels share: a few rows times one panel of columns.

Base weights, adapters and attention all go through it. The panel is read in its stored type, and
sums are float32. Each output is summed in the same order whatever the number of rows, so a row's
result does not depend on its neighbours in the batch.
"""

import itertools
from functools import cache, partial
from typing import Any, NamedTuple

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
    emit_prefetch,
    inlined,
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


class Arguments(NamedTuple):
    """out[r, c] = gain[c] * (addend[r, c] + sum over k of x[r, k] * panel[k, c]), for c < PANEL.

    Columns past a narrow panel's own are left undefined. Strides count a pointer's elements.
    """

    panels: int  # Each follows the last in memory, and gives the next PANEL columns.
    rows: int  # At most ROWS.
    depth: int
    x: Floats
    x_stride: int
    panel: Bytes
    panel_stride: int
    out: Floats
    out_stride: int
    addend: Floats  # May be null, as may `gain`.
    addend_stride: int
    gain: Floats
    # Step k also prefetches `ahead[k * ahead_stride]`, and likewise `aside`.
    ahead: Bytes
    ahead_stride: int
    aside: Bytes
    aside_stride: int


@cache
def tile_product(dtype: torch.dtype) -> Any:
    """The compiled product, for panels of `dtype`. Kernels `call_packed` it with `Arguments`."""
    if dtype == torch.float16 and TRIPLE.startswith("x86") and "+f16c" not in FEATURES:
        raise RuntimeError("this processor cannot convert float16")
    size, is_brain, is_paired = dtype.itemsize, dtype == torch.bfloat16, dtype == PAIRS

    def product(arguments: Words) -> int:
        if is_paired:
            return int(_paired_product(arguments))
        if is_brain:
            return int(_bfloat16_product(arguments))
        return int(_float16_product(arguments) if size == 2 else _float32_product(arguments))

    return compiled(product, str(dtype))


@inlined
def stream(memory: Bytes, stride: int) -> tuple[Bytes, int, Bytes, int]:
    """The product's arguments to prefetch `stride` bytes a step, which may be two cache lines."""
    return memory, stride, memory + stride // 2, stride


def _emit_product(dtype: torch.dtype, b: Any, words: Any) -> Any:
    """A branch for each shape, so that every accumulator has a register."""
    kinds = {int: I64, Floats: F32.as_pointer(), Bytes: ir.IntType(8).as_pointer()}
    given = Arguments(
        *(
            b.load(b.bitcast(b.gep(words, [I64(index)]), kinds[kind].as_pointer()))
            for index, kind in enumerate(Arguments.__annotations__.values())
        )
    )
    done = b.append_basic_block("done")
    # A's panel is often one vector wide. Half of the work is then left out.
    widths = (1, 2) if dtype.itemsize == 4 else (2,)
    is_narrow = b.icmp_signed("<=", given.panel_stride, I64(4 * LANES))
    shape = b.add(given.rows, b.select(is_narrow, I64(ROWS * widths[0]), I64(ROWS * 2)))
    switch = b.switch(shape, done)
    for vectors, count in itertools.product(widths, range(1, ROWS + 1)):
        block = b.append_basic_block(f"rows{count}by{vectors}")
        switch.add_case(I64(count + ROWS * vectors), block)
        b.position_at_end(block)
        with cgutils.for_range(b, given.panels) as panel:
            own = _at_panel(b, given, panel.index)
            _emit_store(b, dtype, _emit_sums(b, dtype, count, vectors, own), own)
            last_block = b.block
        _keep_rolled(last_block.terminator)
        b.branch(done)
    b.position_at_end(done)
    return I64(0)


def _at_panel(b: Any, given: Arguments, index: Any) -> Arguments:
    def moved(pointer: Any, elements: Any) -> Any:
        distance = b.select(cgutils.is_null(b, pointer), I64(0), b.mul(index, elements))
        return b.gep(pointer, [distance])

    columns = {name: I64(PANEL) for name in ("out", "addend", "gain")}
    streams = {
        name: b.mul(given.depth, getattr(given, f"{name}_stride"))
        for name in ("panel", "ahead", "aside")
    }
    steps = (columns | streams).items()
    return given._replace(**{name: moved(getattr(given, name), step) for name, step in steps})


def _emit_sums(b: Any, dtype: torch.dtype, rows: int, vectors: int, given: Arguments) -> list[Any]:
    """Each row has two sums, as one would wait for itself. On a narrow panel they take turns."""
    sums = [[cgutils.alloca_once_value(b, VECTOR(None)) for _ in range(2)] for _ in range(rows)]
    streams = (given.ahead, given.ahead_stride), (given.aside, given.aside_stride)

    def add_step(k: Any, totals: slice) -> None:
        for start, stride in streams[:vectors]:
            emit_prefetch(b, b.gep(start, [b.mul(k, stride)]))
        halves = _load(b, dtype, b.gep(given.panel, [b.mul(k, given.panel_stride)]))
        for row, pair in enumerate(sums):
            at = b.gep(given.x, [b.add(b.mul(I64(row), given.x_stride), k)])
            value = _splat(b, b.load(at))
            for total, half in zip(pair[totals], halves, strict=False):
                b.store(_multiply_add(b, dtype, value, half, b.load(total)), total)

    turns = [slice(0, 2)] if vectors == 2 else [slice(0, 1), slice(1, 2)]
    with cgutils.for_range(b, b.udiv(given.depth, I64(len(turns)))) as loop:
        for turn, totals in enumerate(turns):
            add_step(b.add(b.mul(loop.index, I64(len(turns))), I64(turn)), totals)
        last_block = b.block
    _keep_rolled(last_block.terminator)
    if vectors == 2:
        return [[b.load(total) for total in pair] for pair in sums]
    with b.if_then(b.trunc(given.depth, ir.IntType(1))):
        add_step(b.sub(given.depth, I64(1)), turns[0])
    return [[b.fadd(b.load(even), b.load(odd))] for even, odd in sums]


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


def _emit_store(b: Any, dtype: torch.dtype, sums: list[Any], given: Arguments) -> None:
    columns = range(len(sums[0]) * LANES)
    wide = ir.VectorType(F32, len(columns))
    lanes = [c // 2 + c % 2 * LANES if dtype == torch.bfloat16 else c for c in columns]
    order = ir.VectorType(I32, len(columns))(lanes)

    def or_constant(pointer: Any, value: float) -> Any:
        row = cgutils.global_constant(b, "tile_row", wide([value] * len(columns)))
        return b.select(cgutils.is_not_null(b, pointer), pointer, b.bitcast(row, pointer.type))

    def row_of(matrix: Any, stride: Any, row: int) -> Any:
        return b.bitcast(b.gep(matrix, [b.mul(I64(row), stride)]), wide.as_pointer())

    addend_stride = b.select(cgutils.is_not_null(b, given.addend), given.addend_stride, I64(0))
    addend = or_constant(given.addend, 0)
    factor = b.load(row_of(or_constant(given.gain, 1), I64(0), 0), align=4)
    for row, vectors in enumerate(sums):
        extra = b.load(row_of(addend, addend_stride, row), align=4)
        total = b.fmul(factor, b.fadd(b.shuffle_vector(vectors[0], vectors[-1], order), extra))
        b.store(total, row_of(given.out, given.out_stride, row), align=4)


def _splat(b: Any, value: Any) -> Any:
    single = b.insert_element(VECTOR(ir.Undefined), value, I32(0))
    return b.shuffle_vector(single, single, ir.VectorType(I32, LANES)(None))


_paired_product = primitive(types.int64, partial(_emit_product, PAIRS))
_float32_product = primitive(types.int64, partial(_emit_product, torch.float32))
_float16_product = primitive(types.int64, partial(_emit_product, torch.float16))
_bfloat16_product = primitive(types.int64, partial(_emit_product, torch.bfloat16))
