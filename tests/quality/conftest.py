import json
import signal
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from quantserve.cli.main import main
from tests.support.tiny_models import save_tiny_model
from tests.support.tokenizers import save_tokenizer

PROSE = (Path(__file__).parents[2] / "LICENSE").read_text()


class Done(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def run(monkeypatch, capsys):
    """The program, in this process."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(f"quantserve.cli.{arguments[0]}.configure_logging", lambda _: None, raising=False)
        monkeypatch.setattr(sys, "argv", ["quantserve", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        done = Done(ended.value.code, *capsys.readouterr())
        assert "Traceback" not in done.err
        return done

    return run


@pytest.fixture(scope="session")
def save_model():
    def save(folder, kind="llama", sentencepiece=False, **settings):
        save_tiny_model(folder, kind, **({"vocab_size": 416} | settings))
        save_tokenizer(folder, sentencepiece=sentencepiece)
        return folder

    return save


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, save_model):
    return save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def prose():
    return " ".join(PROSE.split())


@pytest.fixture
def text(tmp_path, prose):
    """About 400 of the tiny tokenizer's tokens."""
    path = tmp_path / "text.txt"
    path.write_text(prose[:500])
    return path
