import pytest

from tests.support.scripted import VISION, scripted_server
from tests.support.tokenizers import TEMPLATES, save_tokenizer


@pytest.fixture(scope="session")
def text_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    save_tokenizer(folder, TEMPLATES["hermes"])
    return folder


@pytest.fixture(scope="module")
def scripted(text_folder):
    with scripted_server(text_folder) as running:
        yield running


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    """A scripted server that takes pictures, and whose template shows earlier thoughts."""
    folder = tmp_path_factory.mktemp("text")
    save_tokenizer(folder, "{% for each in messages %}{{ each.reasoning_content }}{% endfor %}" + TEMPLATES["hermes"])
    with scripted_server(folder, vision=VISION) as running:
        yield running
