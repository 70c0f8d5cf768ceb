"""How the fp16 left operands of the scan lie in scratch memory.

Any fixed order gives the same results. This one is the order in which tensor cores hold a tile in registers, so a
tile is read with wide loads and multiplied without passing through shared memory.
"""

import triton
import triton.language as tl


@triton.jit
def store_tile(pointer: tl.tensor, tile: tl.tensor) -> None:
    rows: tl.constexpr = tile.shape[0]
    columns: tl.constexpr = tile.shape[1]
    # A row is (block, half, row) and a column (block, half, pair, element).
    parts = tl.reshape(tile.to(tl.float16), (rows // 16, 2, 8, columns // 16, 2, 4, 2))
    ordered = tl.reshape(tl.permute(parts, (3, 0, 2, 5, 4, 1, 6)), (rows * columns,))
    tl.store(pointer + tl.arange(0, rows * columns), ordered)


@triton.jit
def fetch_tile(pointer: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """The tile as stored, in pairs of elements, since a loop would carry each fp16 in a register of its own."""
    return tl.load(pointer.to(tl.pointer_type(tl.int32)) + tl.arange(0, ROWS * COLUMNS // 2))


@triton.jit
def unpack_tile(pairs: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    columns: tl.constexpr = 2 * pairs.shape[0] // ROWS
    elements = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(tl.float16, bitcast=True)
    parts = tl.reshape(elements, (columns // 16, ROWS // 16, 8, 4, 2, 2, 2))
    return tl.reshape(tl.permute(parts, (1, 5, 2, 0, 4, 3, 6)), (ROWS, columns))
