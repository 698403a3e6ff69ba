"""az://, against Azurite. What all stores share is in test_stores.py."""

import traceback

import pytest
import torch
from huggingface_hub import constants

from quantserve.checkpoint import fetch_checkpoint, open_checkpoint
from quantserve.errors import CheckpointError
from tests.support.checkpoints import save
from tests.support.stores import BUCKET, Azurite, free_port, upload, use

URL = f"az://{BUCKET}/tiny"


@pytest.fixture(scope="module")
def azurite(tmp_path_factory):
    with Azurite(tmp_path_factory.mktemp("azurite")) as azurite:
        azurite.container = azurite.make_container()
        yield azurite


@pytest.mark.parametrize("variable", ["AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_SAS_TOKEN"])
def test_a_model_is_pinned_read_and_fetched(azurite, tmp_path, monkeypatch, variable):
    def publish(value):
        save(tmp_path / "model", {}, {"a": torch.full((8, 8), value)})
        upload(azurite.container, tmp_path / "model", "tiny")

    secret = azurite.key if variable.endswith("KEY") else azurite.sas("rl")
    use(monkeypatch, azurite.variables(**{variable: f"{secret}\n"}))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    publish(1.0)
    old = open_checkpoint(URL)
    assert old.read("a").eq(1).all()
    publish(2.0)
    with pytest.raises(CheckpointError, match="changed after it was pinned"):
        old.read("a")
    new = open_checkpoint(URL)
    fetch_checkpoint(new)
    assert new.read("a").eq(2).all()


@pytest.mark.parametrize(
    ("url", "permissions", "is_down", "words"),
    [
        ("az://nothing/tiny", "rl", False, "has no container nothing"),
        (URL, "r", False, "a SAS that may read and list"),
        (URL, "rl", True, "cannot be reached"),
    ],
)
def test_the_signature_in_a_requests_url_stays_out_of_errors(azurite, monkeypatch, url, permissions, is_down, words):
    sas = azurite.sas(permissions)
    use(monkeypatch, azurite.variables(AZURE_STORAGE_SAS_TOKEN=sas))
    if is_down:
        monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(CheckpointError, match=words) as caught:
        open_checkpoint(url)
    assert sas.partition("sig=")[2] not in "".join(traceback.format_exception(caught.value))
