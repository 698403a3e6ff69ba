import pytest

from tests.support.adapters import BASE, KINDS, dense_model, save_adapter


@pytest.fixture(scope="session")
def base_model():
    return dense_model(BASE)


@pytest.fixture(scope="session")
def adapters(base_model, tmp_path_factory):
    """A folder for each of KINDS."""
    folder = tmp_path_factory.mktemp("adapters")
    return {name: save_adapter(folder / name, base_model, **config) for name, config in KINDS.items()}
