import pytest

from quantserve.text.tokenizer import load_tokenizer
from tests.support.tokenizers import save_tokenizer


@pytest.fixture(scope="session", params=["byte_level", "sentencepiece"])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    save_tokenizer(folder, sentencepiece=request.param == "sentencepiece")
    return folder


@pytest.fixture(scope="session")
def tokenizer(folder):
    return load_tokenizer(folder)
