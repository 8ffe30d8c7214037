"""Norms and activations. `Kernels` has their definitions."""

import numpy as np

from dora_adapters.cpu.primitives import (
    ONE,
    ZERO,
    Floats,
    address,
    ceil_div,
    exp,
    from_bits,
    inlined,
)
from dora_adapters.cpu.tape import Kernel

TASK_ROWS = 4
# GELU's tanh form is x * sigmoid(x * (LINEAR + CUBIC * x^2)).
GELU_LINEAR, GELU_CUBIC = (np.float32(np.sqrt(8 / np.pi) * c) for c in (1, 0.044715))


@inlined
def task_rows(task: int, rows: int) -> range:
    return range(task * TASK_ROWS, min(rows, (task + 1) * TASK_ROWS))


@inlined
def _norm(
    x: Floats, out: Floats, width: int, weight: Floats, bias: Floats, eps: int, offset: int
) -> None:
    mean = squares = ZERO
    for i in range(width if address(bias) else 0):
        mean += x[i]
    mean /= np.float32(width)
    for i in range(width):
        squares += (x[i] - mean) * (x[i] - mean)
    inverse = ONE / np.sqrt(squares / np.float32(width) + from_bits(eps))
    for i in range(width):
        out[i] = (x[i] - mean) * inverse * (from_bits(offset) + weight[i])
    for i in range(width if address(bias) else 0):
        out[i] += bias[i]


@Kernel
def add_norm(
    task: int,
    rows: int,
    x: Floats,
    scale: int,
    residual: Floats,
    out: Floats,
    width: int,
    weight: Floats,
    bias: Floats,
    eps: int,
    offset: int,
) -> int:
    for row in task_rows(task, rows):
        total = residual + row * width
        if address(x):
            for i in range(width):
                total[i] += from_bits(scale) * x[row * width + i]
        _norm(total, out + row * width, width, weight, bias, eps, offset)
    return ceil_div(rows, TASK_ROWS)


@Kernel
def norm_columns(
    task: int,
    rows: int,
    x: Floats,
    stride: int,
    first: int,
    count: int,
    width: int,
    weight: Floats,
    bias: Floats,
    eps: int,
    offset: int,
) -> int:
    for row in task_rows(task, rows):
        for group in range(count):
            columns = x + row * stride + first + group * width
            _norm(columns, columns, width, weight, bias, eps, offset)
    return ceil_div(rows, TASK_ROWS)


@Kernel
def activate(
    task: int, rows: int, x: Floats, out: Floats, width: int, is_gelu: int, is_gated: int
) -> int:
    linear, cubic = (GELU_LINEAR, GELU_CUBIC) if is_gelu else (ONE, ZERO)
    for row in task_rows(task, rows):
        gate, result = x + (1 + is_gated) * row * width, out + row * width
        up = gate + is_gated * width
        for i in range(width):
            value, factor = gate[i], up[i]
            inner = value * (linear + cubic * value * value)
            result[i] = value * (factor if is_gated else ONE) / (ONE + exp(-inner))
    return ceil_div(rows, TASK_ROWS)
