import functools

import pytest

from tests.gguf.helpers import exported, write_model


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name: write_model(tmp_path_factory.mktemp("folder"), name))


@pytest.fixture(scope="session")
def file_of(folder_of, tmp_path_factory):
    @functools.cache
    def file_of(name, quantize=None):
        return exported(folder_of(name), tmp_path_factory.mktemp("file") / "model.gguf", quantize=quantize)

    return file_of
