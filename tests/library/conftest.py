import re

import pytest

from tests import checkpoints


@pytest.fixture(scope="session")
def on_a_tiny_model(tmp_path_factory):
    """on_a_tiny_model(program) is the program's text with a small random Llama's folder in place of SmolLM2."""
    sizes = {"num_hidden_layers": 6, "intermediate_size": 256, "max_position_embeddings": 256}  # as the docs assume
    folder = checkpoints.write(tmp_path_factory.mktemp("smollm2"), "llama", **checkpoints.BLOCKS_OF_32 | sizes)
    return lambda program: re.sub("smollm2-135m|HuggingFaceTB/SmolLM2-135M-Instruct", folder.as_posix(), program)
