"""Shared memory of our own: what a cluster exchanges, and tiles that stay from reduce to apply.

Triton has no arrays in shared memory, so this is PTX. A launch asks for more than Triton needs, and
we fill it from the top: the terms, the partials, the tiles in the order of their steps, and
then their masks.
"""

import triton
import triton.language as tl

from .tiles import every, load_mask, tile_position


@triton.jit
def instruction(text: tl.constexpr):
    tl.inline_asm_elementwise(text, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def below_top(distance):
    # Static variables come first, from a boundary of 1 KiB, so any of them shows where that is.
    top = tl.inline_asm_elementwise(
        "{ .shared .b8 first; .reg .b32 start, size; mov.u32 start, first;"
        " and.b32 start, start, -1024; mov.u32 size, %dynamic_smem_size;"
        " add.u32 $0, start, size; }",
        "=r", [], tl.int32, is_pure=True, pack=1,
    )  # fmt: skip
    # If LLVM sees this subtraction, it may count a loop down in the top's register, which ptxas
    # 12.8 and 12.9 then take for the top after the loop. The `and` keeps constants from moving.
    return tl.inline_asm_elementwise(
        "{ .reg .b32 address; sub.u32 address, $1, $2; and.b32 $0, address, -16; }",
        "=r,r,r", [top, tl.cast(distance, tl.int32)], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def publish():
    """Arrive at the cluster's barrier, after which the others may read what this one has shared."""
    # A plain release would also wait for every store to global memory.
    instruction("fence.release.sync_restrict::shared::cta.cluster;")
    instruction("barrier.cluster.arrive.relaxed;")


@triton.jit
def read_peer(address, rank, mask):
    """Read four values from a program of the cluster. Masked lanes get zeros."""
    return tl.inline_asm_elementwise(
        "{ .reg .b32 peer; mapa.shared::cluster.u32 peer, $4, $5;"
        " mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0;"
        " @$6 ld.shared::cluster.v4.f32 {$0, $1, $2, $3}, [peer]; }",
        "=f,=f,=f,=f,r,r,b", [address, rank, mask],
        (tl.float32, tl.float32, tl.float32, tl.float32), is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def share_partial(partial, cfg: tl.constexpr):
    address = below_top(cfg.tile.partial_bytes) + 16 * tl.arange(0, cfg.tile.groups)
    tl.inline_asm_elementwise(
        "st.shared.v4.f32 [$1], {$2, $3, $4, $5};", "=r,r,f,f,f,f",
        [address, partial[0], partial[1], partial[2], partial[len(partial) - 1]],
        tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def gather_partials(size, job, cfg: tl.constexpr):
    """Read [tile_groups, tile_parts] partials from the cluster. Those past the last are zero."""
    address = below_top(cfg.tile.partial_bytes) + 16 * tl.arange(0, cfg.tile.groups)[:, None]
    part = tl.arange(0, cfg.tile.parts)[None, :]
    rank = job.sample.to(tl.int32) * size.parts + part if cfg.tile.spans_batch else part
    return read_peer(address, rank, job.has_group[:, None] & (part < size.parts))


@triton.jit
def term_addresses(cfg: tl.constexpr):
    """Each channel has room for four values."""
    return below_top(16 * cfg.tile.channels) + 16 * tl.arange(0, cfg.tile.channels)


@triton.jit
def share_terms(terms, first: tl.constexpr, cfg: tl.constexpr):
    for index in tl.static_range(len(terms)):
        tl.inline_asm_elementwise(
            "st.shared.f32 [$1], $2;", "=r,r,f",
            [term_addresses(cfg) + 4 * (first + index), terms[index]],
            tl.int32, is_pure=False, pack=1,
        )  # fmt: skip


@triton.jit
def tile_addresses(pointer, plane: tl.constexpr, step, cfg: tl.constexpr):
    """Return an address for each vector. Plane 0 is x, and plane 1 is dy."""
    VECTORS: tl.constexpr = cfg.tile.rows * cfg.tile.channels * cfg.tile.span // cfg.tile.vector
    BYTES: tl.constexpr = cfg.tile.vector * pointer.dtype.element_ty.primitive_bitwidth // 8
    tiles = step * (1 + cfg.math.backward) + plane + 1
    return (
        below_top(cfg.tile.partial_bytes + tiles * VECTORS * BYTES) + tl.arange(0, VECTORS) * BYTES
    )


@triton.jit
def copy_tile(pointer, plane: tl.constexpr, size, job, step, cfg: tl.constexpr):
    """Start its copy. Vectors that are not loaded become zero."""
    BYTES: tl.constexpr = cfg.tile.vector * pointer.dtype.element_ty.primitive_bitwidth // 8
    origin, _, _ = tile_position(size, job, step, cfg)
    sources = pointer + origin + every(cfg.tile.vector, job.offsets)
    sizes = tl.where(every(cfg.tile.vector, load_mask(size, job, step, cfg)), BYTES, 0)
    tl.inline_asm_elementwise(
        "cp.async.cg.shared.global [$1], [$2], 16, $3;" if BYTES == 16
        else "cp.async.ca.shared.global [$1], [$2], 8, $3;",
        "=r,r,l,r", [tile_addresses(pointer, plane, step, cfg), sources, sizes],
        tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def flag_addresses(x, job, step, cfg: tl.constexpr):
    """A mask has a byte for each vector."""
    VECTORS: tl.constexpr = cfg.tile.rows * cfg.tile.channels * cfg.tile.span // cfg.tile.vector
    BYTES: tl.constexpr = cfg.tile.vector * x.dtype.element_ty.primitive_bitwidth // 8
    tiles = job.steps * (1 + cfg.math.backward) * VECTORS * BYTES
    return below_top(cfg.tile.partial_bytes + tiles + (step + 1) * max(VECTORS, 16)) + tl.arange(
        0, VECTORS
    )


@triton.jit
def write_flags(bits, x, job, step, cfg: tl.constexpr):
    tl.inline_asm_elementwise(
        "st.shared.u8 [$1], $2;", "=r,r,r", [flag_addresses(x, job, step, cfg), bits],
        tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def read_flags(like, x, job, step, cfg: tl.constexpr):
    inputs = flag_addresses(x, job, step, cfg), every(cfg.tile.vector, like).to(tl.float32)
    return tl.inline_asm_elementwise(
        "ld.shared.u8 $0, [$1];", "=r,r,r", inputs, tl.int32, is_pure=False, pack=1
    )


@triton.constexpr_function
def _wait_group(pending: int) -> str:
    return f"cp.async.wait_group {pending};"


@triton.jit
def await_copies(pending: tl.constexpr):
    """Wait for all but the last `pending` commits.

    Any thread may then read any of their vectors.
    """
    instruction(_wait_group(pending))
    tl.debug_barrier()


@triton.jit
def read_tile(like, pointer, plane: tl.constexpr, step, cfg: tl.constexpr):
    """`like` is a load of the same tile. It gives the result its layout, and ptxas drops it."""
    dtype: tl.constexpr = pointer.dtype.element_ty
    inputs = (
        tile_addresses(pointer, plane, step, cfg),
        every(cfg.tile.vector, like).to(tl.float32),
    )
    if cfg.tile.vector * dtype.primitive_bitwidth == 128:
        a, b, c, d = tl.inline_asm_elementwise(
            "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];", "=r,=r,=r,=r,r,r", inputs,
            (tl.int32, tl.int32, tl.int32, tl.int32), is_pure=False, pack=1,
        )  # fmt: skip
        words = tl.join(tl.join(a, c), tl.join(b, d))
    else:
        a, b = tl.inline_asm_elementwise(
            "ld.shared.v2.b32 {$0, $1}, [$2];", "=r,=r,r,r", inputs,
            (tl.int32, tl.int32), is_pure=False, pack=1,
        )  # fmt: skip
        words = tl.join(a, b)
    if dtype.primitive_bitwidth == 16:
        words = tl.join(words.to(tl.int16), (words >> 16).to(tl.int16))
    return words.to(dtype, bitcast=True).reshape(like.shape)
