"""What the CPU kernels need and Numba lacks: pointers, atomics, bit casts and a fast exp.

The annotations of a kernel are its machine types. `Floats`, `Words` and `Bytes` are pointers,
which can be indexed and added to, and `int` is int64.
"""

import hashlib
import operator
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any, Generic, Protocol, Self, TypeAlias, TypeVar, cast, get_type_hints

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
Float: TypeAlias = Any  # float32 inside a kernel; a Python float would widen it to float64.


class Pointer(Protocol, Generic[T]):
    def __getitem__(self, index: int) -> T: ...
    def __setitem__(self, index: int, value: T) -> None: ...
    def __add__(self, elements: int) -> Self: ...


class Floats(Pointer[Float], Protocol): ...


class Words(Pointer[int], Protocol): ...


class Bytes(Pointer[int], Protocol): ...


MACHINE_TYPES = {
    int: types.int64,
    Floats: types.CPointer(types.float32),
    Words: types.CPointer(types.int64),
    Bytes: types.CPointer(types.uint8),
}
I16, I32, I64, F32 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
CACHE_LINE = 64
RUN = 16  # The floats that `narrow` and `select_run` take at once.
# Sums may be reordered, so that they vectorise. NaN and infinity keep their meaning.
OPTIONS = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
# Numba's cache notices a change to a kernel's own file, but not to the files that it draws on.
SOURCES = [Path(__file__), Path(__file__).with_name("tile.py")]
REVISION = hashlib.sha256(b"".join(path.read_bytes() for path in SOURCES)).hexdigest()[:12]


def compiled(function: Callable[..., int], variant: str = "") -> Any:
    """`function` as a C function, cached on disk. `.address` is good while the result lives."""
    hints = get_type_hints(function)
    signature = MACHINE_TYPES[hints.pop("return")](*(MACHINE_TYPES[t] for t in hints.values()))
    plain = cast(FunctionType, function)
    plain.__qualname__ = f"{plain.__name__}_{variant}_{REVISION}"
    return numba.cfunc(signature, cache=True, **OPTIONS)(plain)


def inlined(function: F) -> F:
    """A helper for kernels."""
    return cast(F, numba.njit(forceinline=True, **OPTIONS)(function))


def primitive(returns: Any, emit: Callable[..., Any]) -> Callable[..., Any]:
    """A function for kernels, whose code is `emit(builder, *arguments)`."""

    def define(typing_context: Any, *arguments: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            values = cgutils.unpack_tuple(builder, packed[0], len(arguments))
            return emit(builder, *values)

        return returns(types.StarArgTuple.from_types(arguments)), generate

    return cast(Callable[..., Any], intrinsic(define))


def call_named(builder: Any, name: str, returns: Any, *arguments: Any, **flags: Any) -> Any:
    """Call an LLVM intrinsic or a C library function."""
    kind = ir.FunctionType(returns, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    return builder.call(function, arguments, **flags)


def _word(builder: Any, value: Any) -> Any:
    is_pointer = isinstance(value.type, ir.PointerType)
    return builder.ptrtoint(value, I64) if is_pointer else builder.sext(value, I64)


def _cast_to(pointer: type, element: Any) -> Callable[..., Any]:
    return primitive(
        MACHINE_TYPES[pointer], lambda b, p: b.inttoptr(_word(b, p), element.as_pointer())
    )


def _call(builder: Any, target: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(I64, [I64] * len(arguments))
    function = builder.inttoptr(target, kind.as_pointer())
    return builder.call(function, [_word(builder, argument) for argument in arguments])


def _call_packed(builder: Any, target: Any, *arguments: Any) -> Any:
    words = cgutils.alloca_once(builder, I64, len(arguments))
    for index, argument in enumerate(arguments):
        builder.store(_word(builder, argument), builder.gep(words, [I64(index)]))
    return _call(builder, target, words)


def _round_to_bfloat16(b: Any, value: Any) -> Any:
    """In 32-bit lanes, where Numba's own integers would take 64."""
    is_vector = isinstance(value.type, ir.VectorType)
    words, halves = (ir.VectorType(t, value.type.count) if is_vector else t for t in (I32, I16))
    bits = b.bitcast(value, words)
    is_odd = b.and_(b.lshr(bits, words(16)), words(1))
    return b.trunc(b.lshr(b.add(b.add(bits, words(0x7FFF)), is_odd), words(16)), halves)


def _narrow_run(b: Any, source: Any, target: Any) -> Any:
    values = b.load(b.bitcast(source, ir.VectorType(F32, RUN).as_pointer()), align=4)
    rounded = _round_to_bfloat16(b, values)
    b.store(rounded, b.bitcast(target, rounded.type.as_pointer()), align=2)
    return I64(0)


def _select_run(b: Any, mask: Any, source: Any, target: Any) -> Any:
    run = ir.VectorType(F32, RUN)
    bits = b.load(b.bitcast(mask, ir.IntType(RUN).as_pointer()), align=1)
    values = b.load(b.bitcast(source, run.as_pointer()), align=4)
    kept = b.select(b.bitcast(bits, ir.VectorType(ir.IntType(1), RUN)), values, run(-np.inf))
    b.store(kept, b.bitcast(target, run.as_pointer()), align=4)
    return I64(0)


def emit_prefetch(b: Any, at: Any) -> Any:
    call_named(b, "llvm.prefetch.p0", ir.VoidType(), at, I32(0), I32(3), I32(1))
    return I64(0)


def _advance(typing_context: Any, pointer: Any, elements: Any) -> Any:
    return pointer(pointer, types.int64), lambda _, b, __, values: b.gep(values[0], values[1:])


_advanced = intrinsic(_advance)


def _add(pointer: Any, elements: Any) -> Any:
    def advance(pointer: Any, elements: Any) -> Any:
        return _advanced(pointer, elements)

    return advance if isinstance(pointer, types.CPointer) else None


overload(operator.add)(_add)

address: Callable[[Pointer[Any]], int] = primitive(types.int64, _word)
as_floats: Callable[[Bytes | int], Floats] = _cast_to(Floats, F32)
as_words: Callable[[Bytes | int], Words] = _cast_to(Words, I64)
as_bytes: Callable[[Floats | int], Bytes] = _cast_to(Bytes, ir.IntType(8))
# Scratch that lasts until the kernel returns. Not for use in a loop.
stack_floats: Callable[[int], Floats] = primitive(
    MACHINE_TYPES[Floats], lambda b, count: b.alloca(F32, count)
)
# Calls the `compiled` function at an address. Surplus arguments are harmless in the C ABI.
call: Callable[..., int] = primitive(types.int64, _call)
# Calls one that takes its arguments as `Words`. Numba's C wrapper copies many arguments in one
# vector, which waits for all of the caller's stores, so short calls could not overlap.
call_packed: Callable[..., int] = primitive(types.int64, _call_packed)
fetch_add: Callable[[Words, int], int] = primitive(
    types.int64, lambda b, p, value: b.atomic_rmw("add", p, value, "acq_rel")
)
load_acquire: Callable[[Words], int] = primitive(
    types.int64, lambda b, p: b.load_atomic(p, "acquire", 8)
)
yield_core: Callable[[], int] = primitive(types.int32, lambda b: call_named(b, "sched_yield", I32))
from_bits: Callable[[Any], Float] = primitive(
    types.float32, lambda b, bits: b.bitcast(b.trunc(bits, I32), F32)
)
to_bits: Callable[[Float], int] = primitive(types.int32, lambda b, value: b.bitcast(value, I32))
# Copies `RUN` floats, with -inf for each whose bit in the mask is clear.
select_run: Callable[[Bytes, Floats, Floats], int] = primitive(types.int64, _select_run)
_as_halves = primitive(types.CPointer(types.int16), lambda b, p: b.bitcast(p, I16.as_pointer()))
_bfloat16_bits = primitive(types.int16, _round_to_bfloat16)
_narrowed_run = primitive(types.int64, _narrow_run)
_fetch_line = primitive(types.int64, emit_prefetch)
_float16_bits = primitive(types.int16, lambda b, x: b.bitcast(b.fptrunc(x, ir.HalfType()), I16))
_larger = primitive(
    types.float32,
    lambda b, x, y: call_named(b, "llvm.maxnum.f32", F32, x, y, fastmath=("nnan", "nsz")),
)

ZERO, HALF, ONE, LOWEST = (np.float32(value) for value in (0, 0.5, 1, -3.4e38))
LOG2_E, EXPONENT_LIMIT = np.float32(np.log2(np.e)), np.float32(100)
# The Taylor series of 2^f, highest power first: within 2e-7 for |f| <= 1/2.
EXP2_SERIES = tuple(np.float32(np.log(2) ** n / np.prod(range(1, n + 1))) for n in range(6, -1, -1))


@inlined
def exp(x: Float) -> Float:
    """e^x, in a form that vectorises. Below 2^-100 it is 0, and above 2^100 it stays there."""
    power = x * LOG2_E
    power = EXPONENT_LIMIT if power > EXPONENT_LIMIT else power
    vanishes = power < -EXPONENT_LIMIT
    power = ZERO if vanishes else power
    whole = np.floor(power + HALF)
    f = power - whole
    c6, c5, c4, c3, c2, c1, c0 = EXP2_SERIES
    series = (((((c6 * f + c5) * f + c4) * f + c3) * f + c2) * f + c1) * f + c0
    return ZERO if vanishes else series * from_bits((np.int32(whole) + 127) << 23)


@inlined
def store_as(memory: Bytes, index: int, value: Float, size: int, is_brain: bool) -> None:
    """Round `value` into an array of float32, or if `size` is 2, of bfloat16 or float16."""
    if size == 4:
        as_floats(memory)[index] = value
    elif is_brain:
        _as_halves(memory)[index] = _bfloat16_bits(value)
    else:
        _as_halves(memory)[index] = _float16_bits(value)


@inlined
def narrow(source: Floats, target: Bytes, count: int) -> None:
    """Round to bfloat16, in place if need be. LLVM's own loop is slow for short arrays."""
    whole = count - count % RUN
    for i in range(0, whole, RUN):
        _narrowed_run(source + i, target + 2 * i)
    for i in range(whole, count):
        store_as(target, i, source[i], 2, True)


@inlined
def prefetch(memory: Bytes, size: int) -> None:
    for offset in range(0, size, CACHE_LINE):
        _fetch_line(memory + offset)


@inlined
def largest(values: Floats, count: int) -> Float:
    best = LOWEST
    for i in range(count):
        best = _larger(best, values[i])
    return best


@inlined
def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b
