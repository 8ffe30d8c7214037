"""Norms, activations, and rotary with the KV write. `Kernels` has their definitions."""

import triton
import triton.language as tl

ACTIVATE_BLOCK, ROTARY_HEADS = tl.constexpr(1024), tl.constexpr(8)


@triton.jit
def _normed(
    x: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
) -> tl.tensor:
    inside = columns < width
    if bias is not None:
        x = tl.where(inside, x - tl.sum(x, 0) / width, 0.0)
    factor = offset + tl.load(weight + columns, inside, 0.0).to(tl.float32)
    x = x * tl.rsqrt(tl.sum(x * x, 0) / width + eps) * factor
    if bias is not None:
        x += tl.load(bias + columns, inside, 0.0).to(tl.float32)
    return x


@triton.jit
def add_norm(
    x: tl.tensor,
    scale: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    total = tl.load(residual + at, inside, 0.0).to(tl.float32)
    if x is not None:
        total += scale * tl.load(x + at, inside, 0.0).to(tl.float32)
    normed = _normed(total, columns, width, weight, bias, eps, offset)
    if x is not None:
        tl.debug_barrier()  # Several threads may hold one element: all read before any writes.
        tl.store(residual + at, total.to(residual.dtype.element_ty), inside)
    tl.store(out + at, normed.to(out.dtype.element_ty), inside)


@triton.jit
def norm_columns(
    x: tl.tensor,
    stride: tl.tensor,
    first: tl.tensor,
    width: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    at = x + tl.program_id(0).to(tl.int64) * stride + first + tl.program_id(1) * width + columns
    inside = columns < width
    values = tl.load(at, inside, 0.0).to(tl.float32)
    normed = _normed(values, columns, width, weight, bias, eps, offset)
    tl.debug_barrier()
    tl.store(at, normed.to(x.dtype.element_ty), inside)


@triton.jit
def activate(
    x: tl.tensor, out: tl.tensor, width: tl.tensor, IS_GELU: tl.constexpr, IS_GATED: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * ACTIVATE_BLOCK + tl.arange(0, ACTIVATE_BLOCK)
    inside = columns < width
    at = x + (2 * row if IS_GATED else row) * width + columns
    gate = tl.load(at, inside, 0.0).to(tl.float32)
    # GELU's tanh form is x * sigmoid(sqrt(8 / pi) * (x + 0.044715 x^3)).
    inner = 1.5957691216057308 * gate * (1 + 0.044715 * gate * gate) if IS_GELU else gate
    result = gate * tl.sigmoid(inner)
    if IS_GATED:
        result *= tl.load(at + width, inside, 0.0).to(tl.float32)
    tl.store(out + row * width + columns, result.to(out.dtype.element_ty), inside)


@triton.jit
def rotate_and_store(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TURNING: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """A program is some heads of one row. They are numbered through q, then k, then v."""
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row)
    if slot < 0:
        return
    head = (tl.program_id(1) * ROTARY_HEADS + tl.arange(0, ROTARY_HEADS))[:, None]
    dim = tl.arange(0, BLOCK_DIM)[None, :]
    inside = (head < HEADS + 2 * KV_HEADS) & (dim < DIM)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    start = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM
    x = tl.load(start + dim, inside, 0.0)
    if TURNING > 0:
        turns, is_first = (head < HEADS + KV_HEADS) & (dim < TURNING), dim < TURNING // 2
        other = tl.load(start + dim + tl.where(is_first, TURNING // 2, -(TURNING // 2)), turns, 0.0)
        c = tl.load(cos + row * TURNING + dim, dim < TURNING, 1.0).to(tl.float32)
        s = tl.load(sin + row * TURNING + dim, dim < TURNING, 0.0).to(tl.float32)
        turned = x.to(tl.float32) * c + other.to(tl.float32) * tl.where(is_first, -s, s)
        x = tl.where(turns, turned.to(x.dtype), x)
        tl.debug_barrier()  # Each element is read by two threads.
        tl.store(start + dim, x, inside & is_query)
    kv_head = head - tl.where(is_value, HEADS + KV_HEADS, HEADS)
    at = ((slot // PAGE * KV_HEADS + kv_head) * PAGE + slot % PAGE) * DIM + dim
    tl.store(keys + at, x, inside & (head >= HEADS) & (head < HEADS + KV_HEADS))
    tl.store(values + at, x, inside & is_value)
