"""Gaps in TVM's support of Blackwell. When one of these tests fails, its workaround can go."""

from pathlib import Path

import pytest
import tvm
from tvm.backend.cuda.cpp import descriptors
from tvm.script import tirx as T


def test_the_block_scaled_encoder_refuses_two_fp4_operands_of_kind_mxf8f6f4():
    types = "float32", "float4_e2m1fn", "float4_e2m1fn", "float8_e8m0fnu"
    with pytest.raises(ValueError, match="mxf4"):
        descriptors.encode_instr_descriptor_block_scaled_uint32(128, 128, 32, *types, False, False)


def test_the_compiler_knows_the_padded_tensor_map_type_of_fp4_but_not_of_fp6():
    (library,) = Path(tvm.__file__).parent.glob("lib/*tvm_compiler*")
    names = library.read_bytes()
    assert b"16U4_ALIGN16B" in names and b"16U6_ALIGN16B" not in names


def test_there_is_no_mma_sync_of_kind_f8f6f4():
    with pytest.raises(KeyError, match="f8f6f4"):
        T.ptx["mma.sync.aligned.m16n8k32.row.col.kind::f8f6f4.f32.e2m1.e2m1.f32"]
