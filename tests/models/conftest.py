import shutil

import pytest


@pytest.fixture
def copy_of(checkpoint, tmp_path):
    """copy_of(family) is a checkpoint that the test may change."""
    return lambda family: shutil.copytree(checkpoint(family), tmp_path / family)
