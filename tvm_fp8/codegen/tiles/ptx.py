"""The PTX of a tile kernel's steps, but for those of the tensor cores: copies, barriers and panels."""

from collections.abc import Callable
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from ...hardware.targets import Feature
from ...ir import Buffer, Expr, Stmt, cast, dtype_of, itemsize, seq, when
from ..layouts.shared import CHUNK, CORE_ROWS, SharedLayout
from . import budget, ops
from .kernel import GROUP_VALUES, WARP, Kernel, registers, serial, shared, unrolled
from .panels import PACKED, WARP_ROWS
from .step import Step
from .tensor_maps import TensorMaps

Rules = dict[type[Step], Callable[[Any], Any]]  # from a step to its instructions

_ADDRESS_MASK = 0x3FFFF  # of a matrix descriptor, which counts in chunks
_LOW_WORD = 0xFFFFFFFF
_WORD = 4  # bytes
_MEETING = 1  # the number of its hardware barrier
_PINNED = {"float32": ("float", "f"), "int32": ("int", "r"), "uint32": ("unsigned", "r")}

# TVM bug: T.cuda.wgmma.noop_barrier takes its register by value, so it pins a copy.
_PIN = """__device__ __forceinline__ void fp8_pin_{kind}({kind}* r) {{
  asm volatile("" : "+{constraint}"(*r) :: "memory");
}}
"""


def ptx(text: str, *args: Any) -> Expr:
    return T.ptx[text](*args)


def u32(value: Expr) -> Expr:
    return cast("uint32", value)


def elected() -> Expr:
    """True in one lane of the warp, always the same."""
    return T.cuda.elect_sync() != u32(0)


def block_sync(kernel: Kernel, publishes: bool) -> list[Expr]:
    """Of the whole cluster. Barriers have a fence of their own; to publish other stores takes a release."""
    if kernel.cluster == 1:
        return [T.cuda.cta_sync()]
    return [ptx("barrier.cluster.arrive" + ("" if publishes else ".relaxed")), ptx("barrier.cluster.wait")]


class TensorCores:
    """What a family of instructions adds to the emitter."""

    def __init__(self, kernel: Kernel, emitter: "Emitter") -> None:
        self.kernel, self.emitter = kernel, emitter

    def rules(self) -> Rules:
        return {}

    def around(self, issuer: Expr, start: list[Any], end: list[Any]) -> tuple[list[Any], list[Any]]:
        """What all threads do before and after their roles, given the barriers that they need anyway."""
        return start, end


class Emitter:
    def __init__(self, kernel: Kernel, warp: Expr) -> None:
        self.kernel, self.maps = kernel, TensorMaps(kernel.copies_densely)
        self.layouts = {buffer: x.layout for buffer, x in kernel.storage.items() if x.layout}
        self.operands = ops.operands_of(kernel.body)
        self.warp, self.lane = warp, kernel.thread % WARP
        self.base = tirx.Var("base", "uint32")  # of the arena, in the shared window
        self.words = shared("arena_words", [budget.layout(kernel)[1] // _WORD], "uint32")
        self.remote = registers("remote", 2, "uint32")

    def rules(self) -> Rules:
        def on_barrier(text: str, step: Any, *operands: Expr) -> Expr:
            return ptx(text, self.at(step.barrier), *operands)

        rules: Rules = {
            ops.LoadTile: self.load_tile,
            ops.PrefetchTile: self.prefetch_tile,
            ops.CopyWord: self.copy_word,
            ops.Pack: lambda x: ptx(PACKED[x.dtype][1], x.word, x.second, x.first),
            ops.StorePanel: self.store_panel,
            ops.DrainStores: lambda _: ptx("cp.async.bulk.wait_group.read", 0),
            ops.Send: self.send,
            ops.BarrierInit: lambda x: on_barrier("mbarrier.init.shared::cta.b64", x, u32(x.arrivals)),
            ops.Wait: lambda x: T.cuda.mbarrier_wait(T.address_of(x.barrier), x.parity),
            ops.Expect: lambda x: on_barrier("mbarrier.arrive.expect_tx.shared::cta.b64", x, u32(x.size)),
            ops.Arrive: lambda x: on_barrier("mbarrier.arrive.shared::cta.b64", x),
            ops.ArriveCopied: lambda x: on_barrier("cp.async.mbarrier.arrive.noinc.shared.b64", x),
            ops.ArriveAtIssuer: lambda x: self.arrive_at(x.barrier, 0),
            ops.FenceProxy: lambda _: ptx("fence.proxy.async.shared::cta"),
            ops.Release: lambda x: self.release(x.barrier, x.blocks),
            ops.Meet: lambda _: ptx("bar.sync", _MEETING, self.kernel.warpgroups * self.kernel.threads),
            ops.Pin: _pin,
            ops.WaitForGrid: lambda _: ptx("griddepcontrol.wait"),
            ops.StartNextGrid: lambda _: ptx("griddepcontrol.launch_dependents"),
        }
        if not self.kernel.architecture.has(Feature.TMA):  # nor dependent launch
            rules |= {ops.Wait: self.poll, ops.WaitForGrid: lambda _: seq()}
        return rules

    def offset(self, place: Any, unit: int = 1) -> Expr:
        """From the start of the arena, in units of this many bytes, before any swizzle."""
        buffer, stride = place.source, itemsize(place.source.dtype)
        shape, indices = list(buffer.shape), list(place.indices)
        if buffer in self.layouts:
            shape, indices = self.layouts[buffer].slabs(shape, indices, stride)
        total = int(buffer.elem_offset) * stride // unit
        for index, extent in reversed(list(zip(indices, shape, strict=True))):
            index = cast("int32", index)
            total += index * (stride // unit) if stride % unit == 0 else index * stride // unit
            stride *= int(extent)
        return total

    def at(self, place: Any, beyond: Expr = 0) -> Expr:
        return self.base + u32(self.offset(place) + beyond)

    def swizzled(self, place: Any) -> Expr:
        """As `at`, for the start of a chunk, in the place that its buffer's layout gives it."""
        if (layout := self.layouts.get(place.source)) is None:
            return self.at(place)
        *outer, row, column = (cast("int32", x) for x in place.indices)
        (line, along), size = layout.oriented(row, column), itemsize(place.source.dtype)
        within = along % (layout.swizzle // size)
        start = place.source[(*outer, *layout.oriented(line, along - within))]
        return self.at(start, within * size ^ layout.turn(line) * CHUNK)

    def load(self, load: Any) -> Expr:
        """An ordinary load of a buffer that has a layout. It reads a whole word, as its neighbour does."""
        if (layout := self.layouts.get(load.source)) is None:
            return load
        size, indices = itemsize(load.source.dtype), [cast("int32", x) for x in load.indices]
        *_, row, column = layout.slabs(list(load.source.shape), indices, size)[1]
        first, second = layout.oriented(*indices[-2:])
        start = load.source[(*indices[:-2], *layout.oriented(first, second - column))]  # of the slab's row
        chunk, each = column // (CHUNK // size) ^ layout.turn(row), _WORD // size
        word = self.words[
            self.offset(start, _WORD) + chunk * (CHUNK // _WORD) + column // each % (CHUNK // _WORD)
        ]
        return tirx.reinterpret(
            dtype_of(load), cast(f"uint{8 * size}", word >> u32(column % each * 8 * size))
        )

    def descriptor(self, tile: Any, fields: int) -> Expr:
        """The address joins the other fields in 32 bits, which is all that changes from stage to stage."""
        start = self.offset(tile, CHUNK) + (fields & _LOW_WORD)
        low = ((self.base & u32(_ADDRESS_MASK)) >> u32(4)) + u32(start)
        return tirx.const(fields & ~_LOW_WORD, "uint64") | cast("uint64", low)

    def on_box(self, step: ops.LoadTile | ops.PrefetchTile, copy: Callable[[str, list[Expr]], Any]) -> Stmt:
        """`copy` gets the rank and the box of this block's share."""
        rows, tensor, corner = step.rows // step.blocks, step.source.source, list(step.source.indices)
        if step.blocks > 1:
            corner[-2] = cast("int32", corner[-2]) + self.kernel.rank * rows
        rank, box = self.box(tensor, corner, rows, step.columns)
        if not step.clipped:
            return seq(copy(rank, box))
        left = cast("int32", tensor.shape[-2]) - cast("int32", corner[-2])
        box[0] = tirx.Select(left >= rows, box[0], self.maps.get(tensor, rows, step.columns, last=True))
        if step.blocks == 1 or isinstance(step, ops.PrefetchTile):
            return when(left > 0, copy(rank, box))
        box[0] = tirx.Select(left > 0, box[0], self.maps.get(tensor, 1, step.columns))
        box[2] = tirx.min(box[2], cast("int32", tensor.shape[-2]) - 1)
        return seq(copy(rank, box))

    def box(self, tensor: Buffer, corner: list[Expr], rows: int, columns: int) -> tuple[str, list[Expr]]:
        """("2d", [the tensor map, then coordinates innermost first])"""
        *outer, column = corner
        coordinates = [cast("int32", x) for x in (column // self.maps.joined(tensor), *reversed(outer))]
        return f"{len(corner)}d", [self.maps.get(tensor, rows, columns), *coordinates]

    def load_tile(self, step: ops.LoadTile) -> Stmt:
        to, barrier, blocks = step.to, self.at(step.barrier), step.blocks

        def copy(rank: str, box: list[Expr]) -> Any:
            text = f"cp.async.bulk.tensor.{rank}.shared::cluster.global.mbarrier::complete_tx::bytes"
            if (
                self.kernel.instruction.blocks > 1 and to.source in self.operands
            ):  # the issuing block counts it
                issuer = ptx("mapa.shared::cluster.u32", self.remote[0], barrier, u32(0))
                return seq(issuer, ptx(text + ".cta_group::2", self.at(to), *box, self.remote[0]))
            if blocks == 1:
                return ptx(text, self.at(to), *box, barrier)
            share = self.kernel.rank * (step.rows // blocks * self.layouts[to.source].swizzle)
            return ptx(
                text + ".multicast::cluster", self.at(to, share), *box, barrier, T.uint16(2**blocks - 1)
            )

        return self.on_box(step, copy)

    def prefetch_tile(self, step: ops.PrefetchTile) -> Stmt:
        return self.on_box(
            step, lambda rank, box: ptx(f"cp.async.bulk.prefetch.tensor.{rank}.L2.global", *box)
        )

    def copy_word(self, step: ops.CopyWord) -> Expr:
        text = f"cp.async.{'cg' if step.size == CHUNK else 'ca'}.shared.global"  # only chunks can bypass L1
        read = u32(tirx.Select(step.valid, step.size, 0))
        return ptx(text, self.swizzled(step.to), T.address_of(step.source), step.size, read)

    def poll(self, step: ops.Wait) -> Stmt:
        """Before Hopper, no instruction waits at a barrier."""
        done = registers("done", 1, "uint32")
        test = ptx("mbarrier.test_wait.parity.shared.b64", done[0], self.at(step.barrier), u32(step.parity))
        return seq(tirx.AllocBuffer(done), test, tirx.While(done[0] == u32(0), seq(test)))

    def release(self, barrier: Any, blocks: int, remote: bool = False) -> Stmt:
        if blocks == 1 and not remote:
            arrive = ptx("mbarrier.arrive.shared::cta.b64", self.at(barrier))
        else:
            arrive = self.arrive_at(barrier, self.lane)
        return seq(T.cuda.warp_sync(), when(self.lane < blocks, arrive))

    def arrive_at(self, barrier: Any, rank: Expr) -> Stmt:
        return seq(
            ptx("mapa.shared::cluster.u32", self.remote[0], self.at(barrier), u32(rank)),
            ptx("mbarrier.arrive.shared::cluster.b64", self.remote[0]),
        )

    def send(self, step: ops.Send) -> Stmt:
        piece, (first,) = step.registers.source, step.registers.indices
        values = [piece[first + at] for at in range(GROUP_VALUES)]
        if step.rank is None:
            return seq(ptx(f"st.shared.v4.{_word_type(piece)}", self.at(step.to), *values))
        maps = [
            ptx("mapa.shared::cluster.u32", self.remote[at], self.at(x), u32(step.rank))
            for at, x in enumerate((step.to, step.barrier))
        ]
        text = f"st_async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.{_word_type(piece)}"
        return seq(*maps, ptx(text, self.remote[0], *values, self.remote[1]))

    def store_panel(self, step: ops.StorePanel) -> Stmt:
        output, (*leading, top, left) = step.to.source, step.to.indices
        first, size = self.kernel.first_row(self.warp), itemsize(output.dtype)
        if step.transposed:
            left, shape = left + first, (step.columns, WARP_ROWS)
        else:
            top, shape = top + first, (WARP_ROWS, step.columns)
        panel = _Panel(self, step.slot, shape[1] * size)
        rank, box = self.box(output, [*leading, top, left], *shape)
        text = f"cp.async.bulk.tensor.{rank}.global.shared::cta.bulk_group"
        store = when(elected(), ptx(text, *box, self.at(step.slot)))
        if step.valid_rows is not None:  # the copy engine would also write rows of the next group
            valid = step.valid_rows - self.kernel.first_row(self.warp)
            store = tirx.IfThenElse(
                valid >= WARP_ROWS, store, panel.copy_rows(output, [*leading, top, left], valid)
            )
        return seq(
            ptx("cp.async.bulk.wait_group.read", int(step.in_flight)),
            T.cuda.warp_sync(),
            panel.write(step.words.source, size, step.transposed),
            ptx("fence.proxy.async.shared::cta"),
            T.cuda.warp_sync(),
            store,
            ptx("cp.async.bulk.commit_group"),
        )


def _word_type(buffer: Buffer) -> str:
    return "f32" if "float" in str(buffer.dtype) else "b32"


def _pin(step: ops.Pin) -> Expr:
    kind, constraint = _PINNED[dtype_of(step.register)]
    source = _PIN.format(kind=kind, constraint=constraint)
    return T.cuda.func_call(f"fp8_pin_{kind}", T.address_of(step.register), source_code=source)


class _Panel:
    """A warp's rows of a panel in shared memory, swizzled by the panel's width."""

    def __init__(self, emitter: Emitter, slot: Any, width: int) -> None:
        self.emitter, self.slot, self.width, self.lane = emitter, slot, width, emitter.lane

    def at(self, row: Expr, byte: Expr) -> Expr:
        pattern = SharedLayout(self.width).turn(row) * CHUNK
        return self.emitter.at(self.slot, row * self.width + (byte ^ pattern))

    def write(self, words: Buffer, size: int, transposed: bool) -> Stmt:
        lane, count = self.lane, int(words.shape[0])
        if size == 2:
            step = min(4, count)

            def matrices(at: Expr) -> Expr:
                """Each lane names a row of one of the 8x8 matrices, which go down and then across."""
                across = at * 2 + lane // WARP_ROWS % (step // 2)
                address = self.at(lane % WARP_ROWS, across * CHUNK)
                if transposed:
                    address = self.at(across * CORE_ROWS + lane % CORE_ROWS, lane // CORE_ROWS % 2 * CHUNK)
                text = f"stmatrix.sync.aligned.m8n8.x{step}{'.trans' if transposed else ''}.shared.b16"
                return ptx(text, address, *[words[at * step + x] for x in range(step)])

            return unrolled("w", count // step, matrices)

        def pair(at: Expr) -> Expr:
            address = self.at(lane // 4 + at % 2 * CORE_ROWS, (at // 2 * 8 + lane % 4 * 2) * size)
            if size == 1:
                return ptx("st.shared.b16", address, words[at])
            return ptx(f"st.shared.v2.{_word_type(words)}", address, words[2 * at], words[2 * at + 1])

        return unrolled("w", count if size == 1 else count // 2, pair)

    def copy_rows(self, buffer: Buffer, corner: list[Expr], rows: Expr) -> Stmt:
        *leading, top, left = corner
        turn, chunks = tirx.Var("turn", "int32"), self.width // CHUNK
        chunk, held = turn * WARP + self.lane, registers("chunk", 4, "uint32")
        row, byte = chunk // chunks, chunk % chunks * CHUNK
        column, words = left + byte // itemsize(buffer.dtype), [held[at] for at in range(4)]
        copy = when(
            tirx.all(row < rows, column < buffer.shape[-1]),
            tirx.AllocBuffer(held),
            ptx("ld.shared.v4.b32", *words, self.at(row, byte)),
            ptx("st.global.v4.b32", T.address_of(buffer[(*leading, top + row, column)]), *words),
        )
        return serial(turn, max(1, WARP_ROWS * chunks // WARP), copy, {"disable_unroll": True})
