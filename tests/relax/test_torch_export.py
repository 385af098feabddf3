"""Graphs from `torch.export`, against the same module in torch with its operands rounded to FP8."""

import numpy as np
import pytest
import tvm
from tvm import relax

import tvm_fp8
from tests.support.relax_modules import entries, launches
from tvm_fp8.relax import QuantizeLinears, convert_parameters

torch = pytest.importorskip("torch")
from tvm.relax.frontend.torch import from_exported_program  # noqa: E402

from tests.support.torch_rounding import in_fp8  # noqa: E402

K = 128


class Block(torch.nn.Module):
    def __init__(self, joined):
        super().__init__()
        self.norm, self.joined = torch.nn.RMSNorm(K, 1e-5), joined
        for name, shape in ({"gate_up": (K, 2 * K)} if joined else {"gate": (K, K), "up": (K, K)}).items():
            setattr(self, name, torch.nn.Linear(*shape, bias=False))
        self.down = torch.nn.Linear(K, K, bias=False)

    def forward(self, x):
        y = self.norm(x)
        gate, up = self.gate_up(y).chunk(2, -1) if self.joined else (self.gate(y), self.up(y))
        return x + self.down(torch.nn.functional.silu(gate) * up)


def imported(model, x, as_parameters=True, **options):
    program = torch.export.export(model.eval(), (x,), **options)
    mod = from_exported_program(program, keep_params_as_input=as_parameters, unwrap_unit_return_tuple=True)
    mod["main"] = mod["main"].with_attr("fp8.expected_rows", 16)
    return mod


def run(mod, x, values):
    arguments = convert_parameters(mod, values) if values else []
    main = relax.VirtualMachine(tvm_fp8.compile(mod, "llvm"), tvm.cpu())["main"]
    return main(tvm.runtime.from_dlpack(x), *arguments).numpy().astype("float64")


@pytest.mark.parametrize(
    ("joined", "dtype", "as_parameters"),
    [(True, torch.bfloat16, True), pytest.param(False, torch.float32, False, marks=pytest.mark.exhaustive)],
)
def test_a_block_is_three_kernels(joined, dtype, as_parameters):
    torch.manual_seed(0)
    model, x = Block(joined).to(dtype), torch.randn(2, 5, K, dtype=dtype) / 16
    mod = QuantizeLinears()(imported(model, x, as_parameters, dynamic_shapes=[{1: torch.export.Dim("m")}]))
    assert launches(mod) == ["fp8_quantize", "fp8_gemm", "fp8_gemm"]
    assert len(entries(tvm_fp8.assembly(mod, "sm_90a"))) == 3
    result = run(mod, x, model.state_dict() if as_parameters else None)
    expected = in_fp8(model)(x.double()).numpy()
    np.testing.assert_allclose(result, expected, atol=0.02 if dtype == torch.bfloat16 else 0.002)


def test_transformers_llama_with_a_tied_head():
    transformers = pytest.importorskip("transformers")

    class Logits(transformers.LlamaForCausalLM):
        def forward(self, ids):
            return super().forward(ids, mask, use_cache=False).logits

    torch.manual_seed(0)
    sizes = {"hidden_size": K, "intermediate_size": K, "vocab_size": 40, "num_attention_heads": 2}
    model = Logits(transformers.LlamaConfig(**sizes, num_hidden_layers=1, tie_word_embeddings=True))
    ids, mask = torch.randint(40, (1, 6)), torch.full((1, 1, 6, 6), -1e9).triu(1)
    mod = QuantizeLinears(skip=["lm_head", "layers.0.self_attn.o_proj"])(imported(model, ids))
    scaled = [x.name.split("_")[-4] for x in mod["main"].params if x.name.endswith("_scale")]
    assert scaled == ["q", "k", "v", "gate", "up", "down"]
    assert launches(mod).count("fp8_quantize") == 3  # Q, K and V share one, as do gate and up
    result = run(mod, ids, {x: y for x, y in model.state_dict().items() if x != "lm_head.weight"})
    mask = mask.double()
    expected = in_fp8(model, ["lm_head", "model.layers.0.self_attn.o_proj"])(ids).numpy()
    np.testing.assert_allclose(result, expected, atol=0.01)
