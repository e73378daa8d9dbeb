import shutil

import pytest

from tests.ops.cases import needs_speed

# All that Triton's interpreter has time for.
INTERPRETED = (
    "test_residual_layouts",
    *(f"test_logits_loss_and_every_gradient[triton-{f}]" for f in ("gemma2", "gpt_oss")),
)


@pytest.fixture(autouse=True)
def _not_in_an_interpreter(request):
    if "backend" in request.fixturenames and not request.node.name.startswith(INTERPRETED):
        needs_speed(request.getfixturevalue("backend"))


@pytest.fixture
def copy_of(checkpoint, tmp_path):
    """copy_of(family) is a checkpoint that the test may change."""
    return lambda family: shutil.copytree(checkpoint(family), tmp_path / family)
