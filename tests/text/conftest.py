import pytest

from fakmodels.text import Tokenizer
from tests.standins import write_tokenizer


@pytest.fixture
def with_template(tmp_path):
    """Makes a tokenizer with the given template."""

    def make(source):
        write_tokenizer(tmp_path, "qwen3")
        (tmp_path / "chat_template.jinja").write_text(source, encoding="utf-8")
        return Tokenizer(tmp_path)

    return make
