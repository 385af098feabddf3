"""The PTX of Blackwell's tensor-core steps."""

from typing import Any

from tvm import tirx
from tvm.backend.cuda.cpp import descriptors
from tvm.script import tirx as T

from ...hardware.formats import E4M3, E8M0
from ...ir import Expr, Stmt, bits, seq, when
from ...tensor_intrin.instruction import MatrixInstruction
from ...tensor_intrin.tcgen05 import WEIGHT_STATIONARY
from ..layouts.shared import CORE_ROWS
from ..tiles import ops
from ..tiles.kernel import COLUMN_GROUP, GROUP_VALUES, WARP, Kernel, registers
from ..tiles.ptx import Emitter, Rules, TensorCores, block_sync, ptx, u32
from .ops import AfterSync, Allocate, BeforeSync, CopyScales, ReadSums, ReleaseSums, WaitForSums

_LANE = 1 << 16  # an address in tensor memory is a lane, which holds a row, and a column
_SCALES = descriptors.encode_smem_descriptor_base_uint64(1, CORE_ROWS, 0)  # a chunk a row, with no swizzle
_SCALE_BYTE_OF_A, _SCALE_BYTE_OF_B = 29, 4  # fields of the instruction descriptor
_PACKED_KINDS = {E8M0.dtype: "mxf4", E4M3.dtype: "mxf4nvf4"}  # by the dtype of the scales
_SCALE_COLUMNS_A_COPY = 4
_MOST_GROUPS_A_LOAD = 16
_MASK_WORDS = 4  # for each block: the rows of D to leave alone, of which there are none


def instruction_descriptor(row: MatrixInstruction, *transposed: bool) -> int:
    """The shape, the element types and the MN-major operands, which the mnemonic leaves out."""
    (m, n, k), blocks = row.shape, row.blocks
    shape = m * blocks, n, k, row.d.dtype
    if not row.scales:
        encode = descriptors.encode_instr_descriptor_dense_uint32
        return int(encode(*shape, row.a.dtype, row.b.dtype, *(transposed or (False, False)), blocks))
    encode = descriptors.encode_instr_descriptor_block_scaled_uint32
    rest = row.scales[0].dtype, False, False, blocks
    if row.a.packed:
        return int(encode(*shape, row.a.dtype, row.b.dtype, *rest))
    # TVM bug: for two FP4 operands its encoder knows only kind::mxf4. The field of e4m3 is zero, so each
    # operand can be encoded beside that.
    of_a, of_b = (
        encode(*shape, *pair, *rest) for pair in ((row.a.dtype, E4M3.dtype), (E4M3.dtype, row.b.dtype))
    )
    return int(of_a | of_b)


class Tcgen05(TensorCores):
    def __init__(self, kernel: Kernel, emitter: Emitter) -> None:
        super().__init__(kernel, emitter)
        self.row = kernel.instruction
        self.group = f"cta_group::{self.row.blocks}"
        (allocation,) = Allocate.within(kernel.body)
        self.word, self.columns = allocation.address, u32(allocation.columns)
        self.origin = registers("tensor_memory_origin", 1, "uint32")

    def rules(self) -> Rules:
        return {
            Allocate: lambda _: seq(),  # it takes a whole warp: see `around`
            ops.Mma: self.mma,
            CopyScales: self.copy_scales,
            ops.Commit: self.commit,
            ReadSums: self.read_sums,
            WaitForSums: lambda _: ptx("tcgen05.wait::ld.sync.aligned"),
            # The first block of a pair issues for both.
            ReleaseSums: lambda step: self.emitter.release(step.barrier, 1, remote=self.row.blocks > 1),
            BeforeSync: lambda _: _before_sync(),
            AfterSync: lambda _: _after_sync(),
        }

    def around(self, issuer: Expr, start: list[Any], end: list[Any]) -> tuple[list[Any], list[Any]]:
        """The issuing warp holds tensor memory, and publishes its address."""
        sync = block_sync(self.kernel, publishes=True)
        fenced = [_before_sync(), *sync, _after_sync()]
        start = [
            tirx.AllocBuffer(self.origin),
            *(sync if self.row.blocks > 1 else ()),  # a pair allocates together, so both must be there
            when(
                issuer,
                ptx(
                    f"tcgen05.alloc.{self.group}.sync.aligned.shared::cta.b32",
                    T.address_of(self.word),
                    self.columns,
                ),
                ptx(f"tcgen05.relinquish_alloc_permit.{self.group}.sync.aligned"),
            ),
            *fenced,
            tirx.BufferStore(self.origin, self.word, [0]),
        ]
        free = ptx(f"tcgen05.dealloc.{self.group}.sync.aligned.b32", self.origin[0], self.columns)
        return start, [T.cuda.warp_sync(), *fenced, when(issuer, free)]

    def at(self, column: Expr) -> Expr:
        return self.origin[0] + u32(column)

    def descriptor(self, tile: Any) -> Expr:
        layout = self.emitter.layouts[tile.source]
        offsets = layout.descriptor_offsets(tile.source.shape)
        return self.emitter.descriptor(
            tile, descriptors.encode_smem_descriptor_base_uint64(*offsets, layout.mode)
        )

    def mma(self, step: ops.Mma) -> Expr:
        tiles = step.rows, step.columns
        descriptor = instruction_descriptor(
            self.row, *(self.emitter.layouts[x.source].transposed for x in tiles)
        )
        operands = self.at(step.column), *map(self.descriptor, tiles)
        if self.row.scales:
            descriptor |= int(step.scale_byte) << _SCALE_BYTE_OF_A | int(step.scale_byte) << _SCALE_BYTE_OF_B
            kind = _PACKED_KINDS[self.row.scales[0].dtype] if self.row.a.packed else "mxf8f6f4"
            text = f"tcgen05.mma.{self.group}.kind::{kind}.block_scale.block{self.row.block}"
            scales = self.at(step.row_scales), self.at(step.column_scales)
            return ptx(text, *operands, u32(descriptor), *scales, step.accumulate)
        form = f"{self.group}.kind::{'f16' if bits(self.row.a.dtype) == 16 else 'f8f6f4'}"
        if self.row.modifier == WEIGHT_STATIONARY:
            return ptx(f"tcgen05.mma.ws.{form}", *operands, u32(descriptor), step.accumulate, T.uint64(0))
        mask = [u32(0)] * (_MASK_WORDS * self.row.blocks)
        return ptx(f"tcgen05.mma.{form}", *operands, u32(descriptor), *mask, step.accumulate)

    def copy_scales(self, step: CopyScales) -> Stmt:
        """Every quarter of tensor memory gets a copy."""
        (*leading, _), copies = step.words.indices, []
        for column in range(0, step.columns, _SCALE_COLUMNS_A_COPY):
            source = self.emitter.descriptor(step.words.source[(*leading, column * WARP)], _SCALES)
            copies.append(
                ptx(f"tcgen05.cp.{self.group}.32x128b.warpx4", self.at(step.first + column), source)
            )
        return seq(*copies)

    def commit(self, step: ops.Commit) -> Expr:
        text, barrier = (
            f"tcgen05.commit.{self.group}.mbarrier::arrive::one.shared::cluster",
            self.emitter.at(step.barrier),
        )
        if step.blocks == 1:
            return ptx(f"{text}.b64", barrier)
        return ptx(f"{text}.multicast::cluster.b64", barrier, T.uint16(2**step.blocks - 1))

    def read_sums(self, step: ReadSums) -> Stmt:
        piece, loads, done = step.registers.source, [], 0
        lane = self.kernel.first_row(self.emitter.warp)
        while left := int(piece.shape[0]) // GROUP_VALUES - done:
            groups = min(1 << left.bit_length() - 1, _MOST_GROUPS_A_LOAD)
            values = [piece[done * GROUP_VALUES + at] for at in range(groups * GROUP_VALUES)]
            source = self.at(lane * _LANE + step.column + done * COLUMN_GROUP)
            loads.append(ptx(f"tcgen05.ld.sync.aligned.16x256b.x{groups}.b32", *values, source))
            done += groups
        return seq(*loads)


def _before_sync() -> Expr:
    return ptx("tcgen05.fence::before_thread_sync")


def _after_sync() -> Expr:
    return ptx("tcgen05.fence::after_thread_sync")
