"""The PTX of Blackwell's tensor-core steps."""

from collections.abc import Callable
from typing import Any

from tvm import tirx
from tvm.backend.cuda.cpp import descriptors
from tvm.script import tirx as T

from ...hardware.formats import E4M3, E8M0
from ...ir import Expr, Stmt, seq, when
from ...tensor_intrin.instruction import MatrixInstruction
from ...tensor_intrin.tcgen05 import MICROSCALED, PAIR, WEIGHT_STATIONARY
from ..tiles import ops
from ..tiles.kernel import (
    COLUMN_GROUP,
    GROUP_VALUES,
    SWIZZLE_BYTES,
    SWIZZLE_ROWS,
    WARP,
    Kernel,
    calls,
    registers,
)
from ..tiles.ptx import DESCRIPTOR_UNIT, Emitter, ptx, u32

_LANE = 1 << 16  # an address in tensor memory is a lane, which holds a row, and a column
_NO_SWIZZLE, _SWIZZLE_128 = 0, 3  # as TVM's encoder numbers them
_OPERAND = descriptors.encode_smem_descriptor_base_uint64(
    0, SWIZZLE_ROWS * SWIZZLE_BYTES // DESCRIPTOR_UNIT, _SWIZZLE_128
)
_SCALES = descriptors.encode_smem_descriptor_base_uint64(0, SWIZZLE_ROWS, _NO_SWIZZLE)  # a unit a row
_SCALE_BYTE_OF_A, _SCALE_BYTE_OF_B = 29, 4  # fields of the instruction descriptor
_SCALE_COLUMNS_A_COPY = 4
_MOST_GROUPS_A_LOAD = 16
_MASK_WORDS = 4  # for each block: the rows of D to leave alone, of which there are none


def instruction_descriptor(row: MatrixInstruction) -> int:
    """The shape and the element types, which the mnemonic leaves out."""
    (m, n, k), blocks = row.shape, 2 if row.modifier == PAIR else 1
    shape = m * blocks, n, k, row.d.dtype
    if row.modifier != MICROSCALED:
        encode = descriptors.encode_instr_descriptor_dense_uint32
        return int(encode(*shape, row.a.dtype, row.b.dtype, False, False, blocks))
    # TVM bug: for two FP4 operands its encoder knows only kind::mxf4. The field of e4m3 is zero, so each
    # operand can be encoded beside that.
    encode = descriptors.encode_instr_descriptor_block_scaled_uint32
    of_a, of_b = (
        encode(*shape, *pair, E8M0.dtype, False, False)
        for pair in ((row.a.dtype, E4M3.dtype), (E4M3.dtype, row.b.dtype))
    )
    return int(of_a | of_b)


class TensorCores:
    def __init__(self, kernel: Kernel, emitter: Emitter) -> None:
        self.kernel, self.emitter, self.row = kernel, emitter, kernel.instruction
        self.group = f"cta_group::{kernel.issued_for}"
        (allocation,) = calls(kernel.body, ops.ALLOCATE)
        self.home, self.columns = allocation.args[0], u32(int(allocation.args[1]))
        self.origin = registers("tensor_memory_origin", 1, "uint32")

    def rules(self) -> dict[Any, Callable[..., Any]]:
        return {
            ops.ALLOCATE: lambda *_: seq(),  # it takes a whole warp: see `around`
            ops.MMA: self.mma,
            ops.COPY_SCALES: self.copy_scales,
            ops.COMMIT: self.commit,
            ops.READ_SUMS: self.read_sums,
            ops.WAIT_FOR_SUMS: lambda: ptx("tcgen05.wait::ld.sync.aligned"),
            ops.RELEASE_SUMS: self.release_sums,
            ops.BEFORE_SYNC: _before_sync,
            ops.AFTER_SYNC: _after_sync,
        }

    def around(self, owner: Expr, sync: list[Expr]) -> tuple[list[Any], list[Any]]:
        """What all threads do before and after their roles. The `owner` warp holds tensor memory."""
        fenced = [_before_sync(), *sync, _after_sync()]
        start = [
            tirx.AllocBuffer(self.origin),
            *(sync if self.kernel.issued_for > 1 else ()),  # a pair allocates together, so both must be there
            when(
                owner,
                ptx(f"tcgen05.alloc.{self.group}.sync.aligned.shared::cta.b32", self.home, self.columns),
                ptx(f"tcgen05.relinquish_alloc_permit.{self.group}.sync.aligned"),
            ),
            *fenced,
            tirx.BufferStore(self.origin, ops.target_of(self.home), [0]),
        ]
        free = ptx(f"tcgen05.dealloc.{self.group}.sync.aligned.b32", self.origin[0], self.columns)
        return start, [T.cuda.warp_sync(), *fenced, when(owner, free)]

    def at(self, column: Expr) -> Expr:
        return self.origin[0] + u32(column)

    def mma(self, _name: Any, column: Expr, a: Any, b: Any, *rest: Any) -> Expr:
        (*scales, accumulate), descriptor = rest, instruction_descriptor(self.row)
        operands = self.at(column), *(self.emitter.descriptor(tile, _OPERAND) for tile in (a, b))
        if self.row.modifier == MICROSCALED:
            of_a, of_b, byte = scales
            descriptor |= int(byte) << _SCALE_BYTE_OF_A | int(byte) << _SCALE_BYTE_OF_B
            text = f"tcgen05.mma.{self.group}.kind::mxf8f6f4.block_scale.scale_vec::1X"
            return ptx(text, *operands, u32(descriptor), self.at(of_a), self.at(of_b), accumulate)
        if self.row.modifier == WEIGHT_STATIONARY:
            text = f"tcgen05.mma.ws.{self.group}.kind::f8f6f4"
            return ptx(text, *operands, u32(descriptor), accumulate, T.uint64(0))
        mask = [u32(0)] * (_MASK_WORDS * self.kernel.issued_for)
        return ptx(f"tcgen05.mma.{self.group}.kind::f8f6f4", *operands, u32(descriptor), *mask, accumulate)

    def copy_scales(self, words: Any, first: Any, columns: Any) -> Stmt:
        """Every quarter of tensor memory gets a copy."""
        place, copies = ops.target_of(words), []
        *leading, _ = place.indices
        for column in range(0, int(columns), _SCALE_COLUMNS_A_COPY):
            source = self.emitter.descriptor(ops.address(place.source, *leading, column * WARP), _SCALES)
            copies.append(ptx(f"tcgen05.cp.{self.group}.32x128b.warpx4", self.at(first + column), source))
        return seq(*copies)

    def commit(self, barrier: Any, blocks: Any) -> Expr:
        text = f"tcgen05.commit.{self.group}.mbarrier::arrive::one.shared::cluster"
        if int(blocks) == 1:
            return ptx(f"{text}.b64", self.emitter.at(barrier))
        return ptx(f"{text}.multicast::cluster.b64", self.emitter.at(barrier), T.uint16(2 ** int(blocks) - 1))

    def read_sums(self, first: Any, column: Expr) -> Stmt:
        piece, loads, done = ops.target_of(first).source, [], 0
        lane = self.kernel.first_row(self.emitter.warp)
        while left := int(piece.shape[0]) // GROUP_VALUES - done:
            groups = min(1 << left.bit_length() - 1, _MOST_GROUPS_A_LOAD)
            values = [piece[done * GROUP_VALUES + at] for at in range(groups * GROUP_VALUES)]
            source = self.at(lane * _LANE + column + done * COLUMN_GROUP)
            loads.append(ptx(f"tcgen05.ld.sync.aligned.16x256b.x{groups}.b32", *values, source))
            done += groups
        return seq(*loads)

    def release_sums(self, barrier: Any) -> Stmt:
        """The first block of a pair issues for both."""
        return self.emitter.release(barrier, 1, remote=self.kernel.issued_for > 1)


def _before_sync() -> Expr:
    return ptx("tcgen05.fence::before_thread_sync")


def _after_sync() -> Expr:
    return ptx("tcgen05.fence::after_thread_sync")
