import functools

import pytest

from tests.support.tiny_models import save_tiny_model


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder and the transformers model of an architecture. Tests must not change either."""

    @functools.cache
    def build(kind):
        folder = tmp_path_factory.mktemp(kind)
        return folder, save_tiny_model(folder, kind)

    return build
