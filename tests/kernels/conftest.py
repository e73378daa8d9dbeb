import os

import pytest

from tests.kernels import platforms


@pytest.fixture(scope="session")
def wine(tmp_path_factory):
    with platforms.wine_in(tmp_path_factory.mktemp("wine")) as environment:
        yield environment


@pytest.fixture
def environment(request, target):
    """In which the test's `target` platform runs. The test is skipped if its tools are missing."""
    if target is platforms.WINDOWS:
        return request.getfixturevalue("wine")
    platforms.need(target.compiler.command[0], *target.emulator[:1])
    return dict(os.environ)
