"""`ops.quantize` for GGUF's types, read back by the gguf package, and with a Hessian."""

import gguf
import pytest
import torch

from fakmodels import ops

# Each type's error on normal weights, as a share of their size, from llama.cpp's own quantiser.
THEIR_ERRORS = {
    "q8_0": 0.0053,
    "q4_0": 0.0859,
    "q5_0": 0.0427,
    "q5_1": 0.0378,
    "q4_k": 0.0713,
    "q5_k": 0.0361,
    "q6_k": 0.0177,
}
FORMATS = [*THEIR_ERRORS, "int8", "int4"]


def values(packed):
    if packed.format not in THEIR_ERRORS:
        return ops.reference.unpack(packed, torch.float32).cpu()
    kind = gguf.GGMLQuantizationType[packed.format.upper()]
    return torch.from_numpy(gguf.quants.dequantize(packed.blocks.flatten(-2).cpu().numpy(), kind))


def correlated(tokens, width):
    """Inputs of unequal strength that mostly lie in a few directions, and a Hessian for them."""
    x = torch.randn(tokens, width) @ (torch.logspace(0, -2, width)[:, None] * torch.randn(width, width))
    x *= torch.rand(width) + 0.1
    hessian = x.T @ x
    return x, hessian + 0.01 * hessian.diagonal().diag()


@pytest.mark.parametrize("format", THEIR_ERRORS)
def test_the_gguf_package_reads_back_weights_as_close_as_llama_cpps(format, backend, device):
    stack = (torch.randn(3, 43, 512) * 0.02).bfloat16()
    packed = ops.quantize(stack.to(device), format)
    assert (packed.format, packed.shape) == (format, (3, 43, 512))
    assert (values(packed) - stack).norm() < THEIR_ERRORS[format] * stack.float().norm()


@pytest.mark.parametrize("with_hessian", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_unusual_rows_are_kept(format, with_hessian, backend, device):
    normal = torch.randn(256)
    one_outlier = torch.cat((normal[1:], torch.tensor([-500.0])))
    unequal_groups = normal * torch.logspace(-3, 0, 256)
    constant = torch.ones(256)
    rows = [normal * 0, constant, -constant, normal + 9, normal - 9, normal * 1e-4, normal * 1e4]
    matrix = torch.stack([*rows, one_outlier, unequal_groups])
    hessian = torch.eye(256, device=device) if with_hessian else None
    errors = values(ops.quantize(matrix.to(device), format, hessian=hessian)) - matrix
    assert (errors.norm(dim=1) <= 0.1 * matrix.norm(dim=1)).all()


@pytest.mark.parametrize("format", FORMATS)
def test_a_hessian_keeps_the_output(format, backend, device):
    matrix = torch.randn(21, 512)
    x, hessian = correlated(1500, 512)

    def output_error(hessian):
        return ((values(ops.quantize(matrix.to(device), format, hessian=hessian)) - matrix) @ x.T).norm()

    weighing_alone = output_error(hessian.diagonal().diag().to(device))
    assert weighing_alone < output_error(None)
    assert output_error(hessian.to(device)) < 0.5 * weighing_alone


def test_errors_are_passed_on_as_in_gptq(backend, device):
    """The paper's update, with an inverse for each column, gives the same codes from the same scales."""
    matrix = torch.randn(9, 96)
    _, hessian = correlated(300, 96)
    strengths = torch.linspace(2, 1, 96) / hessian.diagonal().sqrt()  # falling, so that the columns go in order
    hessian *= strengths * strengths[:, None]
    packed = ops.quantize(matrix.to(device), "int4", hessian=hessian.to(device))
    scales = packed.scales.cpu().view(torch.float16).double().repeat_interleave(32, dim=1)
    expected = matrix.double()
    for j in range(96):
        inverse = hessian[j:, j:].double().inverse()
        error = expected[:, j] - (expected[:, j] / scales[:, j]).round().clamp(-8, 7) * scales[:, j]
        expected[:, j:] -= error[:, None] * inverse[0] / inverse[0, 0]
    torch.testing.assert_close(values(packed), expected.float())


@pytest.mark.parametrize("format", ["q4_0", "q4_k", "q6_k"])
def test_rows_do_not_depend_on_their_neighbours_or_on_the_threads(format):
    matrix = torch.randn(1100, 256)  # more than one piece
    with ops.use_backend("cpu"):
        torch.set_num_threads(1)
        whole = ops.quantize(matrix, format)
        torch.set_num_threads(3)
        assert torch.equal(ops.quantize(matrix[1001:], format).blocks, whole.blocks[1001:])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf, 1e12])
@pytest.mark.parametrize("format", THEIR_ERRORS)
def test_a_value_that_cannot_be_stored_is_refused(format, bad, backend):
    matrix = torch.randn(2, 256)
    matrix[1, 77] = bad
    for hessian in (None, torch.eye(256)):
        with pytest.raises(ValueError, match=f"not finite or is too large for {format}"):
            ops.quantize(matrix, format, hessian=hessian)


@pytest.mark.parametrize(
    ("message", "width", "hessian"),
    [
        ("multiple of 256", 96, None),
        ("hessian", 256, torch.eye(32)),
        ("positive definite", 256, torch.zeros(256, 256)),
        ("positive definite", 256, torch.full((256, 256), torch.nan)),
    ],
)
def test_refusals(message, width, hessian):
    with pytest.raises(ValueError, match=message):
        ops.quantize(torch.ones(2, width), "q4_k", hessian=hessian)
