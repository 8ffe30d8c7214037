"""The operator's kernels, which share out whole matrices as tiles. `Operator` defines them."""

from dora_adapters.cpu.primitives import (
    CACHE_LINE,
    ONE,
    ZERO,
    Bytes,
    Floats,
    Words,
    address,
    as_bytes,
    as_floats,
    as_words,
    call_packed,
    ceil_div,
    from_bits,
    inlined,
    narrow,
    prefetch,
    stack_floats,
)
from dora_adapters.cpu.tape import Kernel
from dora_adapters.cpu.tile import PANEL, ROWS, stream
from dora_adapters.operator import TILE_WORDS
from dora_adapters.packed import ENTRY_WORDS

# A task of the base product: BLOCK_ROWS rows of x, DEPTH_BLOCK elements at a time, which stay in
# the L2 cache, times about TASK_BYTES of panels.
BLOCK_ROWS, DEPTH_BLOCK, TASK_BYTES = 11 * ROWS, 1024, 32 * 1024
NARROW_ROWS = 8
PREFETCH_BYTES = 4096

# The tile product's `Arguments`: from `rows` to `panel`, from `out` to `gain`, and the rest.
Operands = tuple[int, int, Floats, int, Bytes]
Target = tuple[Floats, int, Floats, int, Floats]
Ahead = tuple[Bytes, int, Bytes, int]


@inlined
def _from(vector: Floats, column: int) -> Floats:
    """Null stays null."""
    return vector + (column if address(vector) else 0)


@inlined
def _tiles(
    product: int,
    size: int,
    operands: Operands,
    columns: int,
    target: Target,
    ahead: Ahead,
    edge: Floats,
) -> None:
    """The tile product over any number of `columns`. `edge` is scratch for ROWS * PANEL."""
    whole, left = columns // PANEL * PANEL, columns % PANEL
    if whole:
        call_packed(product, *((whole // PANEL,) + operands + (PANEL * size,) + target + ahead))
    if not left:
        return
    rows, depth, x, x_stride, panels = operands
    last = (1, rows, depth, x, x_stride, panels + whole * depth * size, left * size)
    call_packed(product, *(last + (edge, PANEL, 0, 0, 0) + ahead))
    out, out_stride, addend, addend_stride, gain = target
    for r in range(rows):
        for c in range(whole, columns):
            extra = addend[r * addend_stride + c] if address(addend) else ZERO
            factor = gain[c] if address(gain) else ONE
            out[r * out_stride + c] = factor * (edge[r * PANEL + c - whole] + extra)


@Kernel
def to_pairs(task: int, rows: int, x: Floats, width: int, out: Bytes) -> int:
    """Round x to bfloat16."""
    first = task * NARROW_ROWS
    count = max(0, min(NARROW_ROWS, rows - first))
    narrow(x + first * width, out + 2 * first * width, count * width)
    return ceil_div(rows, NARROW_ROWS)


@inlined
def _adapter_share(
    turn: int, turns: int, tiles: Words, first_site: int, sites: int, bounds: Words, size: int
) -> tuple[Bytes, int]:
    """One of `turns` shares of the A, B and g that `adapt` will read: its start and its bytes."""
    if not address(tiles) or not tiles[0]:
        return as_bytes(0), 0
    tile, within = divmod(turn * tiles[0], turns)
    adapter, start, stop = tiles[1 + tile * TILE_WORDS], 0, 0
    for part in range(sites):
        entry = as_words(adapter) + (first_site + part) * ENTRY_WORDS
        rank, width = entry[0], bounds[part + 1] - bounds[part]
        if rank:
            start = start or entry[2]
            stop = entry[4] + 4 * width if entry[4] else entry[3] + rank * width * size
    first = (stop - start) * within // turns if within >= tiles[0] else 0
    last = (stop - start) * min(within + tiles[0], turns) // turns
    return as_bytes(adapter + start + first), last - first


@Kernel
def multiply(
    task: int,
    rows: int,
    product: int,
    size: int,
    x: Floats,
    depth: int,
    weight: Bytes,
    bias: Floats,
    y: Floats,
    width: int,
    tiles: Words,
    first_site: int,
    sites: int,
    bounds: Words,
    adapter_size: int,
) -> int:
    """y = x W^T + bias. Many rows leave memory idle, so it fetches the adapters of `tiles` too."""
    span = ceil_div(TASK_BYTES, depth * size * PANEL) * PANEL
    spans, blocks = ceil_div(width, span), ceil_div(rows, BLOCK_ROWS)
    if task >= spans * blocks:
        return spans * blocks
    block, first = task // spans, task % spans * span
    top = rows * block // blocks
    height = rows * (block + 1) // blocks - top
    groups, panels = ceil_div(height, ROWS), ceil_div(width, PANEL)
    edge = stack_floats(ROWS * PANEL)
    adapters = (blocks * panels * groups, tiles, first_site, sites, bounds, adapter_size)
    for column in range(first, min(first + span, width), PANEL):
        columns = min(PANEL, width - column)
        stride = columns * size
        share = ceil_div(stride, groups)
        for k in range(0, depth, DEPTH_BLOCK):
            steps, panel = min(DEPTH_BLOCK, depth - k), weight + column * depth * size + k * stride
            for group in range(groups):
                row = top + height * group // groups
                count = top + height * (group + 1) // groups - row
                if groups == 1:
                    ahead = stream(panel + PREFETCH_BYTES, stride)
                else:  # Each group of rows fetches its share of the next weights.
                    following = panel + steps * (stride + group * share)
                    turn = (block * panels + column // PANEL) * groups + group
                    adapter, wanted = _adapter_share(turn, *adapters)
                    pace = min(CACHE_LINE, ceil_div(wanted, depth))
                    ahead = (following, share, adapter + k * pace if wanted else following, pace)
                out = y + row * width + column
                addend, addend_stride = (out, width) if k else (_from(bias, column), 0)
                operands = (count, steps, x + row * depth + k, depth, panel)
                target = (out, width, addend, addend_stride, as_floats(0))
                _tiles(product, size, operands, columns, target, ahead, edge)
    return spans * blocks


@inlined
def _add_to_rows(y: Floats, stride: int, rows: int, vector: Floats, width: int, sign: int) -> None:
    if address(vector):
        for r in range(rows):
            for c in range(width):
                y[r * stride + c] += vector[c] if sign > 0 else -vector[c]


@Kernel
def adapt(
    task: int,
    rows: int,
    plain: int,
    size: int,
    paired: int,
    tiles: Words,
    x: Floats,
    in_features: int,
    y: Floats,
    bias: Floats,
    first_site: int,
    sites: int,
    bounds: Words,
) -> int:
    """y = g * (y - bias + sB(Ax)) + bias'. A task is one tile of rows at one site."""
    tasks = tiles[0] * sites
    if task >= tasks:
        return tasks
    tile, part = tiles + 1 + task // sites * TILE_WORDS, task % sites
    adapter, top, bottom = as_bytes(tile[0]), tile[1], tile[1] + tile[2]
    entry = as_words(adapter) + (first_site + part) * ENTRY_WORDS
    rank, scale, a, b = entry[0], from_bits(entry[1]), adapter + entry[2], adapter + entry[3]
    if not rank:
        return tasks
    left, width, y_stride = bounds[part], bounds[part + 1] - bounds[part], bounds[sites]
    gain, old_bias = as_floats(tile[0] + entry[4] if entry[4] else 0), _from(bias, left)
    prefetch(a, PREFETCH_BYTES)
    prefetch(as_bytes(gain), 4 * width if entry[4] else 0)
    new_bias = as_floats(adapter + entry[5]) if entry[5] else old_bias
    # How many values make an element of A, and of B.
    in_a = 2 if paired and in_features % 2 == 0 else 1
    in_b = 2 if paired and rank % 2 == 0 else 1
    depth, padded = in_features // in_a, ceil_div(rank, PANEL) * PANEL
    low, edge = stack_floats(ROWS * padded), stack_floats(ROWS * PANEL)
    for row in range(top, bottom, ROWS):
        count, out = min(ROWS, bottom - row), y + row * y_stride + left
        for column in range(0, rank, PANEL):
            panel, stride = a + column * in_features * size, min(PANEL, rank - column) * size * in_a
            operands = (1, count, depth, x + row * depth, depth, panel, stride)
            result = (low + column, padded, 0, 0, 0) + stream(panel + PREFETCH_BYTES, stride)
            call_packed(paired if in_a == 2 else plain, *(operands + result))
        for c in range(count * padded):
            low[c] *= scale
        if in_b == 2:
            narrow(low, as_bytes(low), count * padded)
        _add_to_rows(out, y_stride, count, old_bias, width, -1)
        expanding, element = (count, rank // in_b, low, padded // in_b, b), size * in_b
        target = (out, y_stride, out, y_stride, gain)
        ahead = stream(b + PREFETCH_BYTES, PANEL * element)
        _tiles(paired if in_b == 2 else plain, element, expanding, width, target, ahead, edge)
        _add_to_rows(out, y_stride, count, new_bias, width, 1)
    return tasks
