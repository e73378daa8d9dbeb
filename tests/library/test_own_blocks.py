"""A user's block, written as any torch module is, in a model that is built, saved and loaded."""

import pytest
import torch

import fakmodels
from fakmodels.cli import main
from fakmodels.spec import KINDS, AttentionSpec, LayerSpec, Spec
from fakmodels.utils.scripts import run_file

BLOCK = """
from dataclasses import dataclass
import torch
from fakmodels.layers import Linear
from fakmodels.layers.registry import implements
from fakmodels.spec import FFNSpec

@dataclass(frozen=True, kw_only=True)
class GainSpec(FFNSpec):
    pass

@implements(GainSpec)
class Gain(torch.nn.Module):
    def __init__(self, width, spec):
        super().__init__()
        self.proj = Linear(width, width)
        torch.nn.init.eye_(self.proj.weight)
        self.gain = torch.nn.Parameter(torch.full((width,), 0.5))
        self.register_buffer("ramp", torch.arange(width) / width, persistent=False)
        self.order = torch.arange(width).flip(0)

    def forward(self, x):
        return self.gain * self.ramp * self.proj(x)[..., self.order]
"""


@pytest.fixture
def plugin(tmp_path):
    (tmp_path / "blocks.py").write_text(BLOCK, encoding="utf-8")
    yield tmp_path / "blocks.py"
    KINDS.pop("GainSpec", None)


def built(plugin, **options):
    ffn = run_file(plugin).GainSpec(inner=8, activation="silu")
    layer = LayerSpec(attention=AttentionSpec(heads=2, kv_heads=1, head_dim=8, rope=fakmodels.ops.Rope(8)), ffn=ffn)
    return fakmodels.build(Spec(vocab_size=512, width=16, layers=(layer,), context=64), **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_block_keeps_the_values_that_its_constructor_gives(plugin, tmp_path, dtype):
    model = built(plugin, dtype=dtype)
    fakmodels.save(model, tmp_path / "model")
    loaded = fakmodels.load(tmp_path / "model", "cpu", dtype)
    for block in (each.model.layers[0].mlp for each in (model, loaded)):
        assert block.gain.tolist() == [0.5] * 16
        assert block.proj.weight.tolist() == torch.eye(16).tolist()
        assert block.ramp.dtype == dtype and block.ramp.tolist() == [at / 16 for at in range(16)]
    ids = torch.arange(9)[None]
    assert torch.equal(loaded(ids), model(ids))


def test_a_run_of_such_a_model_loads(plugin, checkpoint, tmp_path):
    model = built(plugin)
    tokenizer = fakmodels.load_tokenizer(checkpoint("llama"))
    recipe = fakmodels.Recipe(method="full", steps=1)
    fakmodels.train(model, [{"text": "Ahoy there"}], tmp_path / "run", recipe, tokenizer=tokenizer, progress=False)
    ids = torch.arange(9)[None]
    torch.testing.assert_close(fakmodels.load(tmp_path / "run", "cpu")(ids), model(ids))


def test_a_command_finds_the_block_in_a_plugin(plugin, checkpoint, tmp_path, capsys):
    fakmodels.save(built(plugin), tmp_path / "model")
    del KINDS["GainSpec"]
    command = ["generate", "Hi", "--model", str(tmp_path / "model"), "--tokenizer", str(checkpoint("llama"))]
    command += ["--raw", "--max-new-tokens", "2"]
    assert main(command) == 1
    assert "--plugin" in capsys.readouterr().err
    assert main([*command, "--plugin", str(tmp_path / "missing.py")]) == 1
    assert "missing.py is not a .py file" in capsys.readouterr().err
    assert main([*command, "--plugin", str(plugin)]) == 0
