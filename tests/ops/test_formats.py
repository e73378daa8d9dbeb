"""The packed formats: exact values against the `gguf` package, what unpacking writes, and how layers hold them."""

import copy

import gguf
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fakmodels import layers, ops
from tests.ops import cases
from tests.ops.cases import BF16, GGUF, IMPORTED, PACKED, WIDENED


def test_the_cases_know_every_format():
    assert {*PACKED, *IMPORTED, *GGUF} == set(ops.formats.FORMATS)


@pytest.mark.parametrize("name", GGUF)
@ops.precision("exact")
def test_gguf_types_are_read_exactly_from_an_odd_address(name, backend, device):
    block = ops.formats.named(name).block
    width = 768 if block == 256 else 224
    rows = cases.matrix(37, width, stored=name).blocks.flatten(-2)
    kind = gguf.GGMLQuantizationType[name.removesuffix("_gguf").upper()]
    wanted = torch.from_numpy(gguf.dequantize(rows.numpy(), kind))
    assert gguf.GGML_QUANT_SIZES[kind] == (block, ops.formats.named(name).block_bytes)

    data = torch.cat([rows.new_zeros(1), rows.flatten()]).to(device)[1:].view(rows.shape)
    packed = ops.Packed.from_gguf(data, name)
    assert (packed.shape, packed.format, packed.blocks.data_ptr()) == ((37, width), name, data.data_ptr())
    assert_read_exactly(packed, wanted, device)


@pytest.mark.parametrize("name", IMPORTED)
@ops.precision("exact")
def test_imported_formats_are_read_exactly(name, backend, device):
    packed = cases.matrix(37, 192, stored=name)
    wanted = ops.reference.unpack(packed, torch.float32)
    assert_read_exactly(packed.map(lambda tensor: tensor.to(device)), wanted, device)
    stack = cases.matrix(3, 5, 64, stored=name)
    assert torch.equal(stack.mT[1:, 2:4].unpack(), ops.reference.unpack(stack, torch.float32)[1:, 2:4].mT)


def test_fp8_is_the_nearest_e4m3_to_each_groups_scaled_values():
    matrix = torch.randn(2, 5, 192) * torch.logspace(-6, 3, 5)[:, None]
    matrix[0, 0, :64] = 0
    packed = ops.quantize(matrix, "fp8")
    assert (packed.format, packed.shape, packed.group) == ("fp8", (2, 5, 192), 64)
    largest = matrix.unflatten(2, (3, 64)).abs().amax(dim=3).repeat_interleave(64, dim=2)
    half_a_step = torch.maximum(matrix.abs() / 16, largest / 448 / 1024)
    assert ((packed.unpack() - matrix).abs() <= half_a_step * 1.0001).all()
    with pytest.raises(ValueError, match="not finite"):
        ops.quantize(torch.full((1, 32), torch.inf), "fp8")


@pytest.mark.parametrize("scales", [(2, 3), (2, 4), (2, 24), (1, 2), (2, 0)])
def test_scales_that_do_not_fit_their_codes_are_refused(scales):
    with pytest.raises(ValueError, match=r"scales|group"):
        ops.Packed(torch.zeros(2, 6, 16).byte(), torch.zeros(scales).int(), format="affine4")


def assert_read_exactly(packed, wanted, device):
    width = wanted.shape[1]
    assert torch.equal(packed.unpack().cpu(), wanted)
    assert torch.equal(packed.unpack(BF16).cpu(), wanted.to(BF16))
    assert torch.equal(ops.embedding(torch.arange(37, device=device), packed).cpu(), wanted)
    x = torch.eye(width, device=device, requires_grad=True)
    y = ops.linear(x, packed)
    assert torch.equal(y.T.cpu(), wanted)
    assert torch.equal(ops.linear(x[-3:], packed).T.cpu(), wanted[:, -3:])
    (grad,) = torch.autograd.grad(y, x, torch.eye(width, 37, device=device))
    assert torch.equal(grad[:37].cpu(), wanted)


@pytest.mark.parametrize(
    ("message", "make"),
    [
        ("unknown GGUF type 'tq1_0'", lambda data: ops.Packed.from_gguf(data, "tq1_0")),
        ("unknown GGUF type 'mxfp4'", lambda data: ops.Packed.from_gguf(data, "mxfp4")),
        ("whole 210-byte blocks", lambda data: ops.Packed.from_gguf(data, "q6_k")),
        ("in 2 or 3 axes", lambda data: ops.Packed.from_gguf(data[0], "q4_k")),
        ("q4_k does not have torch.float32 blocks", lambda data: ops.Packed.from_gguf(data.float(), "q4_k")),
        ("no packed format", lambda data: ops.Packed(data[:, None], None)),
        ("multiple of 256", lambda _data: ops.Packed.empty((2, 96), "q4_k", "cpu")),
    ],
)
def test_what_is_no_gguf_matrix_is_refused(message, make):
    with pytest.raises((ValueError, TypeError), match=message):
        make(torch.zeros(2, 144, dtype=torch.uint8))


class Written(TorchDispatchMode):
    """The bytes that operators write, in place or not."""

    total = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not operator.is_view and "empty" not in operator.name():
            self.total += result.nbytes
        return result


@pytest.mark.parametrize("name", [*PACKED, *IMPORTED, *GGUF])
def test_unpacking_writes_little_more_than_its_result(name):
    packed = cases.matrix(64, 1024, stored=name.removesuffix("_reordered"))  # a matmul reorders x instead
    takes_more_passes = name in ("q5_0", "q5_1", "q3_k", "q5_k", "q6_k", "nvfp4", *WIDENED)
    for dtype, most in ((BF16, 4.5 if takes_more_passes else 3), (torch.float32, 3)):
        with Written() as written:
            dense = packed.unpack(dtype)
        assert dense.nbytes <= written.total <= most * dense.nbytes


def test_a_layer_keeps_its_format_through_moves_copies_and_state_dicts():
    x = torch.randn(3, 256)
    linear = layers.Linear(256, 5, bias=False)
    for name in ("int4", "q4_0", "iq4_nl", "q4_k", "int8"):  # the second and third have one shape
        packed = cases.matrix(5, 256, stored=name)
        linear.pack("weight", ops.Packed.empty((5, 256), name, "meta"))
        state = {"weight_blocks": packed.blocks} | ({} if name in GGUF else {"weight_scales": packed.scales})
        linear.load_state_dict(state, assign=True)
        moved = copy.deepcopy(linear).to("cpu", BF16)
        assert moved.state_dict().keys() == state.keys()
        assert moved.matrix().format == name
        assert torch.equal(moved(x), ops.linear(x, packed))


@pytest.mark.parametrize(
    "formats", [("q6_k", "q4_k", "iq4_xs", "q5_0", "q4_0"), ("iq2_s", "fp8", "nvfp4", "affine4_reordered", "nf4")]
)
@ops.precision("exact")
def test_a_mix_of_types_compiles_as_one_graph(formats, device):
    names = dict(zip(("table", "gate", "up", "down", "head"), formats, strict=True))
    tensors = {key: cases.matrix(256, 256, stored=name) for key, name in names.items()}
    tensors |= {"ids": torch.arange(5), "gate.a": cases.matrix(2, 256), "gate.b": cases.matrix(256, 2)}

    def call(o, t):
        x = o.embedding(t["ids"], t["table"], dtype=t["gate.a"].dtype) * 16
        hidden = o.gated_ffn(x, cases.weight(t, "gate"), t["up"], t["down"], activation="silu")
        return o.linear_cross_entropy(hidden, t["head"], t["ids"])

    torch.compiler.reset()
    compiled = torch.compile(lambda t: call(ops, t), fullgraph=True, backend="aot_eager")
    placed = cases.placed(tensors, device)
    cases.assert_agrees(cases.differentiate(compiled(placed), placed), cases.expected(cases.Case(call, tensors)))
