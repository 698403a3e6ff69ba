"""Nothing that a model, a server, a checkpoint or a user wrote can drive a terminal or forge a line of a log."""

import contextlib
import json
import logging
import shutil
import sys
import unicodedata
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from quantserve.api.logs import configure_logging
from quantserve.cli.main import main
from quantserve.errors import QuantServeError
from quantserve.escaping import escape_controls, escape_line
from quantserve.replica.verification.report import Finding, Report
from tests.support.fixtures import TINY

HOSTILE = "x\x1b[2J\x9b\x7f\r[/b]\nforged"
SHOWN = r"x\x1b[2J\x9b\x7f\r[/b]"


def controls_in(text):
    return {character for character in text if unicodedata.category(character) in ("Cc", "Cs")}


def assert_harmless(output):
    assert SHOWN in output
    assert controls_in(output) == {"\n"}
    assert not any(line.startswith("forged") for line in output.splitlines())


@pytest.fixture(autouse=True)
def logging_as_it_was(monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    monkeypatch.setattr(logging, "captureWarnings", lambda _: None)


@pytest.fixture
def quantserve(monkeypatch, capsys):
    """Runs a command in this process, and returns all that it printed."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["quantserve", *map(str, arguments)])
        with pytest.raises(SystemExit):
            main()
        return "".join(capsys.readouterr())

    return run


def test_what_unicode_calls_a_control_is_escaped_and_nothing_else():
    everything = "".join(map(chr, range(0x10000))) + "👩‍💻"
    assert controls_in(escape_controls(everything)) == {"\t", "\n"}
    assert len(escape_line(everything).splitlines()) == 1
    controls = controls_in(everything)
    plain = "".join(character for character in everything if character not in controls) + "\t\n\r\n"
    assert escape_controls(plain) == plain


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_a_message_is_one_line_of_the_log(capsys, log_format):
    configure_logging(log_format)
    logging.getLogger("quantserve").warning("Loading %s", HOSTILE)
    (line,) = capsys.readouterr().err.splitlines()
    assert "forged" in line
    assert not controls_in(line)


def test_a_traceback_forges_no_line_of_the_log(capsys):
    configure_logging("text")
    logging.getLogger("quantserve").error("Failed", exc_info=ValueError(HOSTILE))
    assert_harmless(capsys.readouterr().err)


@pytest.mark.parametrize("kind", [QuantServeError, RuntimeError])
def test_the_error_that_ends_a_command(quantserve, monkeypatch, kind):
    def fail(*_, **__):
        raise kind(HOSTILE)

    monkeypatch.setattr("quantserve.cli.inspect.judge", fail)
    assert_harmless(quantserve("inspect", "model"))


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(TINY / "base", tmp_path / "model")


@pytest.fixture
def hostile_checkpoint(folder):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"architectures": [HOSTILE]}))
    return folder


def test_inspect_with_a_value_of_the_config(quantserve, hostile_checkpoint):
    assert_harmless(quantserve("inspect", hostile_checkpoint))
    assert controls_in(quantserve("inspect", hostile_checkpoint, "--json")) == {"\n"}


def test_inspect_with_a_tensors_name(quantserve, folder):
    weights = folder / "model.safetensors"
    save_file(load_file(weights) | {HOSTILE: torch.zeros(1)}, weights)
    assert_harmless(quantserve("inspect", folder))


def test_inspect_with_a_folders_name(quantserve, folder, tmp_path):
    hostile = tmp_path / HOSTILE  # two levels, as it holds a slash
    hostile.parent.mkdir()
    output = quantserve("inspect", folder.rename(hostile))
    assert SHOWN in output.splitlines()[0]
    assert_harmless(output)


def test_the_termination_message(quantserve, hostile_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTSERVE_TERMINATION_LOG", str(tmp_path / "message"))
    assert_harmless(quantserve("verify", hostile_checkpoint))
    message = json.loads((tmp_path / "message").read_text())["message"]
    assert SHOWN in message
    assert controls_in(message) == {"\n"}


def test_verify_with_a_finding(quantserve, monkeypatch):
    replica = SimpleNamespace(report=Report([Finding("chat turn", "warning", HOSTILE)]))
    monkeypatch.setattr("quantserve.replica.replica.Replica", lambda *_, **__: contextlib.nullcontext(replica))
    assert_harmless(quantserve("verify", "model"))
