"""The PTX of a tile kernel's steps, but for those of the tensor cores: copies, barriers and panels."""

from collections.abc import Callable
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from ...ir import Buffer, Expr, Stmt, cast, itemsize, seq, static, when
from . import ops
from .epilogue import WARP_ROWS
from .kernel import GROUP_VALUES, SWIZZLE_ROWS, WARP, Kernel, registers, serial, unrolled
from .panels import PACKED
from .tensor_maps import TensorMaps

_CHUNK = 16  # bytes: what a swizzle moves as one
_LINE = 128  # bytes: the swizzle's pattern changes from one line of shared memory to the next

# A matrix descriptor counts in units of 16 bytes. Its low word is the address and the unused leading offset.
DESCRIPTOR_UNIT = 16
_ADDRESS_MASK = 0x3FFFF
_LEADING_OFFSET = 1 << 16

# TVM bug: T.cuda.wgmma.noop_barrier takes its register by value, so it pins a copy.
_PIN = '__device__ __forceinline__ void fp8_pin(float* r) { asm volatile("" : "+f"(*r) :: "memory"); }\n'


def ptx(text: str, *args: Any) -> Expr:
    return T.ptx[text](*args)


def u32(value: Expr) -> Expr:
    return cast("uint32", value)


def elected() -> Expr:
    """True in one lane of the warp, always the same."""
    return T.cuda.elect_sync() != u32(0)


class Emitter:
    def __init__(self, kernel: Kernel, warp: Expr) -> None:
        self.kernel, self.maps = kernel, TensorMaps()
        self.warp, self.lane = warp, kernel.thread % WARP
        self.base = tirx.Var("base", "uint32")  # of the arena, in the shared window
        self.remote = registers("remote", 2, "uint32")

    def rules(self) -> dict[Any, Callable[..., Any]]:
        return {
            ops.LOAD_TILE: self.load_tile,
            ops.PREFETCH_TILE: self.prefetch_tile,
            ops.COPY_WORD: lambda to, source, valid: ptx(
                "cp.async.ca.shared.global", self.at(to), source, 4, u32(tirx.Select(valid, 4, 0))
            ),
            ops.PACK: lambda word, dtype, first, second: ptx(
                PACKED[dtype.value][1], ops.target_of(word), second, first
            ),
            ops.STORE_PANEL: self.store_panel,
            ops.DRAIN_STORES: lambda: ptx("cp.async.bulk.wait_group.read", 0),
            ops.SEND: self.send,
            ops.BARRIER_INIT: lambda barrier, count: ptx(
                "mbarrier.init.shared::cta.b64", self.at(barrier), int(count)
            ),
            ops.WAIT: T.cuda.mbarrier_wait,
            ops.EXPECT: lambda barrier, size: ptx(
                "mbarrier.arrive.expect_tx.shared::cta.b64", self.at(barrier), int(size)
            ),
            ops.ARRIVE: lambda barrier: ptx("mbarrier.arrive.shared::cta.b64", self.at(barrier)),
            ops.ARRIVE_COPIED: lambda barrier: ptx(
                "cp.async.mbarrier.arrive.noinc.shared.b64", self.at(barrier)
            ),
            ops.FENCE_PROXY: lambda: ptx("fence.proxy.async.shared::cta"),
            ops.RELEASE: self.release,
            ops.PIN: lambda register: T.cuda.func_call("fp8_pin", register, source_code=_PIN),
            ops.WAIT_FOR_GRID: lambda: ptx("griddepcontrol.wait"),
            ops.START_NEXT_GRID: lambda: ptx("griddepcontrol.launch_dependents"),
        }

    def offset(self, pointer: Any, unit: int = 1) -> Expr:
        """From the start of the arena, in units of this many bytes."""
        place = ops.target_of(pointer)
        stride = itemsize(place.source.dtype)
        total = int(place.source.elem_offset) * stride // unit
        for index, extent in reversed(list(zip(place.indices, place.source.shape, strict=True))):
            index = cast("int32", index)
            total += index * (stride // unit) if stride % unit == 0 else index * stride // unit
            stride *= int(extent)
        return total

    def at(self, pointer: Any, beyond: Expr = 0) -> Expr:
        return self.base + u32(self.offset(pointer) + beyond)

    def descriptor(self, tile: Any, high_word: int) -> Expr:
        low = ((self.base & u32(_ADDRESS_MASK)) >> u32(4)) + u32(
            self.offset(tile, DESCRIPTOR_UNIT) + _LEADING_OFFSET
        )
        return T.uint64(high_word) | cast("uint64", low)

    def box(self, source: Any, rows: int, columns: int, blocks: int) -> tuple[str, list[Expr]]:
        """("2d", [the tensor map, then coordinates innermost first]) of this block's share."""
        place = ops.target_of(source)
        corner = [cast("int32", index) for index in place.indices]
        if blocks > 1:
            corner[-2] += self.kernel.rank * (rows // blocks)
        return f"{len(corner)}d", [self.maps.get(place.source, rows // blocks, columns), *corner[::-1]]

    def load_tile(self, to: Any, source: Any, *args: Any) -> Expr:
        (rows, columns, blocks), barrier = map(int, args[:3]), self.at(args[3])
        rank, box = self.box(source, rows, columns, blocks)
        text = f"cp.async.bulk.tensor.{rank}.shared::cluster.global.mbarrier::complete_tx::bytes"
        if self.kernel.issued_for > 1 and rows > 1:  # an operand, whose bytes the issuing block counts
            issuer = ptx("mapa.shared::cluster.u32", self.remote[0], barrier, u32(0))
            return seq(issuer, ptx(text + ".cta_group::2", self.at(to), *box, self.remote[0]))
        if blocks == 1:
            return ptx(text, self.at(to), *box, barrier)
        share = self.kernel.rank * (rows // blocks * columns * itemsize(ops.target_of(to).source.dtype))
        return ptx(text + ".multicast::cluster", self.at(to, share), *box, barrier, T.uint16(2**blocks - 1))

    def prefetch_tile(self, _depth: Any, source: Any, *args: Any) -> Expr:
        rank, box = self.box(source, *map(int, args[:3]))
        return ptx(f"cp.async.bulk.prefetch.tensor.{rank}.L2.global", *box)

    def release(self, barrier: Any, blocks: Any, remote: bool = False) -> Stmt:
        if int(blocks) == 1 and not remote:
            arrive = [ptx("mbarrier.arrive.shared::cta.b64", self.at(barrier))]
        else:
            arrive = [
                ptx("mapa.shared::cluster.u32", self.remote[0], self.at(barrier), u32(self.lane)),
                ptx("mbarrier.arrive.shared::cluster.b64", self.remote[0]),
            ]
        return seq(T.cuda.warp_sync(), when(self.lane < int(blocks), *arrive))

    def send(self, to: Any, rank: Expr, barrier: Any, first: Any) -> Stmt:
        place = ops.target_of(first)
        values = [place.source[place.indices[0] + at] for at in range(GROUP_VALUES)]
        maps = [
            ptx("mapa.shared::cluster.u32", self.remote[at], self.at(x), u32(rank))
            for at, x in enumerate((to, barrier))
        ]
        text = "st_async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
        return seq(*maps, ptx(text, self.remote[0], *values, self.remote[1]))

    def store_panel(self, first: Any, to: Any, columns: Any, valid: Expr, slot: Any, in_flight: Any) -> Stmt:
        place = ops.target_of(to)
        *leading, top, left = place.indices
        top, size = top + self.kernel.first_row(self.warp), itemsize(place.source.dtype)
        panel = _Panel(self, slot, int(columns) * size)
        rank, box = self.box(ops.address(place.source, *leading, top, left), WARP_ROWS, int(columns), 1)
        text = f"cp.async.bulk.tensor.{rank}.global.shared::cta.bulk_group"
        store = when(elected(), ptx(text, *box, self.at(slot)))
        if static(valid) != ops.UNSET:  # the copy engine would also write rows of the next group
            valid -= self.kernel.first_row(self.warp)
            store = tirx.IfThenElse(
                valid >= WARP_ROWS, store, panel.copy_rows(place.source, [*leading, top, left], valid)
            )
        return seq(
            ptx("cp.async.bulk.wait_group.read", int(in_flight)),
            T.cuda.warp_sync(),
            panel.write(ops.target_of(first).source, size),
            ptx("fence.proxy.async.shared::cta"),
            T.cuda.warp_sync(),
            store,
            ptx("cp.async.bulk.commit_group"),
        )


class _Panel:
    """A warp's rows of a panel in shared memory, swizzled by the panel's width."""

    def __init__(self, emitter: Emitter, slot: Any, width: int) -> None:
        self.emitter, self.slot, self.width, self.lane = emitter, slot, width, emitter.lane

    def at(self, row: Expr, byte: Expr) -> Expr:
        pattern = row * self.width // _LINE % (self.width // _CHUNK) * _CHUNK
        return self.emitter.at(self.slot, row * self.width + (byte ^ pattern))

    def write(self, words: Buffer, size: int) -> Stmt:
        lane, count = self.lane, int(words.shape[0])
        if size == 2:
            step = min(4, count)

            def matrices(at: Expr) -> Expr:
                address = self.at(lane % WARP_ROWS, (at * 2 + lane // WARP_ROWS % (step // 2)) * _CHUNK)
                text = f"stmatrix.sync.aligned.m8n8.x{step}.shared.b16"
                return ptx(text, address, *[words[at * step + x] for x in range(step)])

            return unrolled("w", count // step, matrices)

        def pair(at: Expr) -> Expr:
            address = self.at(lane // 4 + at % 2 * SWIZZLE_ROWS, (at // 2 * 8 + lane % 4 * 2) * size)
            if size == 1:
                return ptx("st.shared.b16", address, words[at])
            return ptx("st.shared.v2.f32", address, words[2 * at], words[2 * at + 1])

        return unrolled("w", count if size == 1 else count // 2, pair)

    def copy_rows(self, buffer: Buffer, corner: list[Expr], rows: Expr) -> Stmt:
        *leading, top, left = corner
        turn, chunks = tirx.Var("turn", "int32"), self.width // _CHUNK
        chunk, held = turn * WARP + self.lane, registers("chunk", 4, "uint32")
        row, byte = chunk // chunks, chunk % chunks * _CHUNK
        column, words = left + byte // itemsize(buffer.dtype), [held[at] for at in range(4)]
        copy = when(
            tirx.all(row < rows, column < buffer.shape[-1]),
            tirx.AllocBuffer(held),
            ptx("ld.shared.v4.b32", *words, self.at(row, byte)),
            ptx("st.global.v4.b32", ops.address(buffer, *leading, top + row, column), *words),
        )
        return serial(turn, max(1, WARP_ROWS * chunks // WARP), copy, {"disable_unroll": True})
