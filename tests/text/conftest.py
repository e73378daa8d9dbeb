import pytest

from fakmodels.text import Tokenizer
from tests.standins import STYLES, write_tokenizer
from tests.text.own_markup import OWN_MARKUP, write_own_markup


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    folders = {style: tmp_path_factory.mktemp("tokenizer") for style in STYLES}
    for style, folder in folders.items():
        write_tokenizer(folder, style)
    return folders


@pytest.fixture(scope="session")
def tokenizers(folders, tmp_path_factory):
    others = {style: write_own_markup(tmp_path_factory.mktemp(style), style) for style in OWN_MARKUP}
    return {style: Tokenizer(folder) for style, folder in (folders | others).items()}


@pytest.fixture
def with_template(tmp_path):
    """Makes a tokenizer with the given template."""

    def make(source):
        write_tokenizer(tmp_path, "qwen3")
        (tmp_path / "chat_template.jinja").write_text(source, encoding="utf-8")
        return Tokenizer(tmp_path)

    return make
