"""The GEMMs on a narrow weight: which of them decode it, and how their arguments are laid out."""

from dataclasses import replace

from ..errors import Error
from ..hardware.formats import E2M1, E4M3, E4M3_FNUZ, E8M0, FORMATS, SUB_BYTE
from ..hardware.targets import Architecture, Feature, architecture
from ..ir import bits, ceil_div
from ..kernels.gemm import MX_BLOCK, Grouping
from ..kernels.weights import CODES, WORD, ZERO_DTYPE, Layout, WeightSpec, cast_func, unsigned_func
from ..match.decode import SPAN
from ..runtime.arrays import Array, row_major
from ..runtime.cache import Kernel
from . import operands, sub_byte
from .operands import FLOATS, FNUZ, HALVES, INT8, OCP, Operands, padded_k
from .parts import PackedWeight, Scale, Scales, Weight
from .plan import Plan
from .quantize import INT4, NVFP4, dequantized

# The dtype of a weight's scales -> the lengths of the groups that may have one each
GROUPS = {E8M0.dtype: (MX_BLOCK,), E4M3.dtype: (NVFP4[1],), **dict.fromkeys(FLOATS, (SPAN, 64, 32))}
_FEWEST_FOR_FP8 = 32  # values in a group: the K of one 8-bit MMA


def check(
    plan: Plan,
    a: Array,
    b: Weight,
    scale_a: Scale,
    scale_b: Scale,
    bias: Array | None,
    out_dtype: str,
    accumulate: str,
    grouping: Grouping,
) -> Operands:
    """As `operands.check`, for every kind of weight and scale."""
    packed = isinstance(b, PackedWeight)
    if isinstance(b, PackedWeight):
        if scale_b is not None:
            raise Error("a packed weight holds its scales: leave `scale_b` out, and pass `a`'s as `scale_a`")
        if b.spec is None:
            b, *scales = b.arrays
            scales = [x and replace(x, name="scale") for x in scales]
            scale_b = Scales(*scales) if scales[1:] else scales[0]
    machine = architecture(plan.target)
    if is_native_nvfp4(machine, a, scale_a) and is_native_nvfp4(machine, b, scale_b):
        assert isinstance(b, Array) and isinstance(scale_a, Scales) and isinstance(scale_b, Scales)
        inputs = operands.check(a, b, scale_a.tensor, scale_b.tensor, bias, out_dtype, accumulate, grouping)
        blocks = unsigned(plan, scale_a.blocks), scale_b.blocks if packed else unsigned(plan, scale_b.blocks)
        return replace(inputs, spec=replace(inputs.spec, nvfp4=True), stored=blocks)
    if isinstance(scale_a, Scales):
        a, scale_a = _in_bfloat16(plan, a, scale_a)
    if isinstance(b, Array) and b.ndim > 1 and _is_decoded(plan, a, b, scale_a, scale_b):
        b = in_rows(plan, b, scale_b, None)
    if not isinstance(b, PackedWeight):
        assert not isinstance(scale_b, Scales) or b is None or b.ndim < 2
        plain = scale_b if isinstance(scale_b, Array) else None
        return operands.check(a, b, scale_a, plain, bias, out_dtype, accumulate, grouping)

    assert b.spec
    if a.dtype not in (*HALVES, *OCP, *FNUZ, *INT8):
        raise Error(f"`a` is {a.dtype}: convert it to bfloat16 or float16, or `quantize` it to FP8")
    has_mx_scales = scale_a is not None and scale_a.dtype == E8M0.dtype
    if has_mx_scales or not (a.dtype in HALVES or (takes_fp8(b.spec, a.dtype) and b.spec.layout.run != 2)):
        a, scale_a = _in_bfloat16(plan, a, scale_a)
    dtype = a.dtype if a.dtype in HALVES else E4M3_FNUZ.dtype if a.dtype in FNUZ else E4M3.dtype
    *stored, coarse = b.arrays
    decoded = Array("b", dtype, b.shape, row_major(b.shape), a.device)
    inputs = operands.check(a, decoded, scale_a, coarse, bias, out_dtype, accumulate, grouping)
    return replace(inputs, spec=replace(inputs.spec, weight=b.spec), stored=tuple(stored))


def is_native_nvfp4(machine: Architecture, q: Weight, scale: Scale) -> bool:
    """Whether it is NVFP4 that the tensor cores take as it lies, beside another such operand."""
    if not (machine.has(Feature.TCGEN05) and isinstance(q, Array) and q.ndim and isinstance(scale, Scales)):
        return False
    (blocks, tensor), (*rows, k) = scale, q.shape
    return (
        [x and x.dtype for x in (q, blocks, tensor)] == [E2M1.dtype, E4M3.dtype, "float32"]
        and k > 0
        and k % SPAN == 0
        and blocks.shape == (*rows, k // NVFP4[1])
        and tensor.shape in operands.tensor_scale_shapes(q)
    )


def unsigned(plan: Plan, blocks: Array) -> Array:
    """The tensor cores know no sign of a block scale, so a negative one gives NaN and not a wrong sum."""
    result = plan.empty(blocks.shape, blocks.dtype, blocks.name)
    if blocks.size:
        codes = (x.view((x.size,), dtype="uint8") for x in (plan.packed(blocks), result))
        plan.launch(Kernel(unsigned_func, ()), *codes)
    return result


def takes_fp8(spec: WeightSpec, activations: str) -> bool:
    """Whether FP8 holds its values, so that these activations need not be widened."""
    if spec.scale == E8M0.dtype and activations in OCP:  # scaling the sum of each MMA is slower than widening
        return spec.folds(E4M3.dtype)
    return activations in (*OCP, *FNUZ) and bits(spec.dtype) == 4 and spec.group >= _FEWEST_FOR_FP8


def in_rows(plan: Plan, q: Array, scale: Scale, zero: Array | None) -> PackedWeight:
    """The weight with its values where they are, if that can be. Its few scales are copied."""
    q = sub_byte.widened(plan, q) if q.dtype in SUB_BYTE and q.dtype not in CODES else q
    q.require_dtype(*CODES)
    *lead, n, k = q.shape
    scale, coarse, group = _split(plan, q, scale)
    width = 8 if q.bytewise else bits(q.dtype)
    if width < 8 and not (q.dtype == E2M1.dtype and q.packed and k % 2 == 0):
        raise Error(
            f"`{q.name}` is packed {q.dtype}, which is read only as contiguous, aligned FP4 with an even K: "
            "pass a fresh copy of that kind, or int8"
        )
    layout = Layout.LOW_FIRST if width == 8 or q.low_first else Layout.HIGH_FIRST
    spec = WeightSpec(q.dtype, width, layout, group, scale.dtype if scale else None, zero is not None)
    shape = (*lead, *spec.words_shape(n, padded_k(k)))
    data = q.view((*lead, n, k // 2), dtype="uint8") if width < 8 else replace(q, dtype="uint8")
    words = plan.packed(data, (*shape[:-1], shape[-1] * WORD // 8)).view(shape, dtype="uint32")
    if zero is not None:
        zero = _cast(plan, _for_each_group(zero, q, group), ZERO_DTYPE)
    groups = [x and _transposed(plan, spec, x, k) for x in (scale, zero)]
    return PackedWeight(q.shape, spec, (words, *groups, coarse))


def _is_decoded(plan: Plan, a: Array, b: Array, scale_a: Array | None, scale_b: Scale) -> bool:
    """Else the tensor cores take it as it is."""
    if isinstance(scale_b, Scales) or b.dtype in INT4:
        return True
    if b.dtype in (*INT8, *SUB_BYTE) and a.dtype in HALVES:
        return True
    if b.dtype in INT8 or b.dtype not in FORMATS:
        return b.dtype in INT8 and a.dtype in (*OCP, *FNUZ)
    if scale_b is None or scale_b.dtype not in (E8M0.dtype, E4M3.dtype):
        return False
    both_mx = scale_a is not None and scale_a.dtype == scale_b.dtype == E8M0.dtype
    return not both_mx or architecture(plan.target).has(Feature.WGMMA)  # which would have to scale every MMA


def _in_bfloat16(plan: Plan, a: Array, scale: Scale) -> tuple[Array, Array | None]:
    """With its short blocks' scales applied, which is exact. Gives the scale that is left."""
    if isinstance(scale, Scales):
        a.require_dtype(E2M1.dtype)
        return replace(dequantized(plan, a, scale.blocks, None, "bfloat16"), name=a.name), scale.tensor
    if scale is not None and scale.dtype == E8M0.dtype:
        scale.require_shape(operands.scale_shapes(a.shape)["1x32"])
        return replace(dequantized(plan, a, scale, None, "bfloat16"), name=a.name), None
    return _cast(plan, sub_byte.widened(plan, a) if a.dtype in SUB_BYTE else a, "bfloat16"), scale


def _cast(plan: Plan, x: Array, dtype: str) -> Array:
    result = plan.empty(x.shape, dtype, x.name)
    if x.size:
        source = plan.packed(replace(x, dtype="uint8") if x.dtype in INT4 else x)
        plan.launch(Kernel(cast_func, (x.dtype, dtype)), source.view((x.size,)), result.view((x.size,)))
    return result


def _split(plan: Plan, q: Array, scale: Scale) -> tuple[Array | None, Array | None, int]:
    """(the scales of its groups, a coarser float32 scale, the length of a group)"""
    blocks, coarse = scale if isinstance(scale, Scales) else (scale, None)
    if isinstance(scale, Scales) and not (blocks and blocks.dtype == E4M3.dtype and coarse):
        raise Error(
            "a pair of scales is NVFP4's: float8_e4m3fn for each 16 values, then float32 for the tensor"
        )
    if blocks is None:
        return None, None, SPAN
    blocks.require_dtype(*GROUPS)
    if blocks.dtype == E4M3.dtype:
        q.require_dtype(E2M1.dtype)
    *rows, k = q.shape
    shapes = {(*rows, ceil_div(k, group)): group for group in reversed(GROUPS[blocks.dtype])}
    if coarse is not None:
        coarse.require_dtype("float32")
        coarse.require_shape(*operands.tensor_scale_shapes(q))
    if blocks.shape in shapes and not (blocks.dtype == "float32" and blocks.shape[-1] == 1):
        return blocks, coarse, shapes[blocks.shape]
    operands.reject_swizzled(blocks, q)
    if blocks.dtype in FLOATS and operands.fits(replace(blocks, dtype="float32"), q):
        return None, blocks if blocks.dtype == "float32" else _cast(plan, blocks, "float32"), SPAN
    choices = ", or ".join(f"{shape} for groups of {group}" for shape, group in shapes.items())
    raise Error(
        f"`{blocks.name}` is {blocks.dtype} {blocks.shape}, which does not fit `{q.name}` {q.shape}: pass "
        f"{choices}" + (", or one scale, one a row, or one a 128x128 block" if blocks.dtype in FLOATS else "")
    )


def _for_each_group(zero: Array, q: Array, group: int) -> Array:
    *rows, k = q.shape
    shape = (*rows, ceil_div(k, group))
    if zero.size != 1:
        zero.require_shape(shape, tuple(rows), (*rows, 1))
    if zero.shape == tuple(rows):
        zero = zero.view((*rows, 1), (*zero.strides, 0))
    return (zero.view(()) if zero.size == 1 else zero).broadcast(shape)


def _transposed(plan: Plan, spec: WeightSpec, x: Array, k: int) -> Array:
    """Scales or zero points as `WeightSpec.groups_shape` has them."""
    *lead, n, _ = x.shape
    (count, pitch), dtype = spec.groups_shape(n, padded_k(k), x.dtype)
    if dtype != x.dtype:
        x = plan.packed(x, (*lead, n, count * WORD // 8)).view((*lead, n, count), dtype=dtype)
    result = plan.empty((*lead, count, pitch), dtype, x.name)
    plan.copy(x.T, result)
    return result
