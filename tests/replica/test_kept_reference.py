"""A second start uses the first's reference, and no kept reference changes a verdict."""

import os
import pwd
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from quantserve.errors import VerificationError
from quantserve.options import make_options
from quantserve.replica.replica import Replica
from quantserve.replica.verification import kept
from quantserve.replica.verification.kept import KeptTruth
from quantserve.replica.verification.truth import Truth
from quantserve.runner import rank, stamp
from quantserve_kernels.cpu import NativeOps
from tests.support.checkpoints import editing_tensors
from tests.support.fixtures import TINY

SMALL = {"max_model_len": 64, "max_num_seqs": 4, "device": "cpu"}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(kept.FOLDER_VARIABLE, str(tmp_path / "references"))
    return tmp_path / "references"


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(TINY / "base", tmp_path / "model")


@pytest.fixture
def computes(folder, monkeypatch):
    """Starts a replica, and tells whether that computed the reference."""
    run_reference, calls = rank.run_reference, []
    monkeypatch.setattr(rank, "run_reference", lambda *arguments: calls.append(1) or run_reference(*arguments))

    def start(model, wants_report=False, **options):
        calls.clear()
        with Replica(make_options(model, **SMALL | options), wants_report=wants_report) as replica:
            start.report = replica.report
        return bool(calls)

    return start


def only_entry(folder):
    (path,) = folder.iterdir()
    return KeptTruth(folder, path.stem)


@pytest.mark.parametrize("source", [TINY / "ct-w4a16", TINY.parent / "experts" / "qwen3moe-ct-w4a16"])
def test_a_second_start_runs_every_check_against_the_kept_reference(computes, source):
    assert computes(source)
    first = computes.report.findings
    assert not computes(source)
    for before, after in zip(first, computes.report.findings, strict=True):
        assert (after.check, after.outcome) == (before.check, before.outcome)
        assert after.value == pytest.approx(before.value, abs=1e-5)


def test_a_pipelines_stages_share_one_entry(folder, caplog):
    options = make_options(TINY / "base", **SMALL, pipeline_parallel_size=2, distributed_executor_backend="mp")
    for is_second in (False, True):
        with caplog.at_level("INFO"), Replica(options):
            assert ("used the reference that is kept" in caplog.text) == is_second
    assert only_entry(folder).read()


def test_the_verify_command_and_a_cache_that_is_off_compute_it(computes, model, monkeypatch):
    assert computes(model)
    assert computes(model, wants_report=True, verify=False)
    monkeypatch.setenv(kept.FOLDER_VARIABLE, "off")
    assert computes(model)


def test_other_options_or_code_have_a_reference_of_their_own(computes, folder, model, monkeypatch):
    assert computes(model)
    assert not computes(model, max_kl=0.2)
    assert computes(model, quantization="int8")
    assert computes(model, hf_overrides={"rms_norm_eps": 2e-5})
    assert computes(model, max_model_len=20)
    monkeypatch.setattr(stamp, "_code_digest", lambda: b"another version")
    assert computes(model)
    assert len(list(folder.iterdir())) == 5


def test_one_changed_bit_is_noticed_though_the_size_and_modification_time_stay(computes, model):
    assert computes(model)
    weights = model / "model.safetensors"
    before = weights.stat()
    data = bytearray(weights.read_bytes())
    data[-1000] ^= 1
    weights.write_bytes(data)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert computes(model)


def test_damage_that_the_key_misses_is_still_found_and_named(computes, folder, model, monkeypatch):
    monkeypatch.setattr(rank, "stamp_of", lambda _: "unchanged")
    with editing_tensors(model):
        pass  # so that both versions have one layout
    assert computes(model)
    with editing_tensors(model) as tensors:
        tensors["model.layers.1.mlp.up_proj.weight"][3, 3] = torch.nan
    with pytest.raises(VerificationError, match=r"checkpoint is damaged.*not finite is layer 1"):
        computes(model)
    assert not list(folder.iterdir())


def test_a_wrong_reference_is_computed_again_and_replaced(computes, folder, model):
    assert computes(model)
    entry = only_entry(folder)
    truth = entry.read()
    entry.write(replace(truth, logprobs=[rows[:, ::-1] for rows in truth.logprobs]))
    assert computes(model)
    assert not computes(model)


def test_a_faulty_kernel_fails_a_second_start_too(computes, model, monkeypatch):
    assert computes(model)
    pack = NativeOps.pack
    monkeypatch.setattr(NativeOps, "pack", lambda self, weight: pack(self, weight * 3))
    with pytest.raises(VerificationError, match="The first layer that diverges is layer 0"):
        computes(model)


def test_a_folder_that_cannot_be_written_is_done_without(computes, folder, model):
    folder.write_text("a file")
    assert computes(model)


@pytest.mark.parametrize("named", ["", "~/references"])
def test_a_user_without_a_home_keeps_nothing(named, tmp_path, monkeypatch):
    monkeypatch.setenv(kept.FOLDER_VARIABLE, named)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert kept.cache_folder().is_relative_to(tmp_path)
    monkeypatch.delenv("HOME")
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)  # as under an id that the image does not list
    assert kept.cache_folder() is None


TRUTH = Truth(logprobs=[np.zeros((2, 500), np.float32), np.ones((3, 500), np.float32)], experts={})


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:999] + b"\1" + data[1000:]]
)
def test_a_damaged_entry_is_ignored(tmp_path, damage):
    entry = KeptTruth(tmp_path, "a" * 64)
    entry.write(TRUTH)
    assert [rows.tolist() for rows in entry.read().logprobs] == [rows.tolist() for rows in TRUTH.logprobs]
    entry.path.write_bytes(damage(entry.path.read_bytes()))
    assert entry.read() is None


def test_another_keys_entry_is_ignored(tmp_path):
    ours, theirs = KeptTruth(tmp_path, "a" * 64), KeptTruth(tmp_path, "b" * 64)
    theirs.write(TRUTH)
    theirs.path.rename(ours.path)
    assert ours.read() is None


def test_the_least_recently_used_entries_make_room_and_other_files_stay(tmp_path, monkeypatch):
    first, second, third = (KeptTruth(tmp_path, letter * 64) for letter in "abc")
    (tmp_path / "notes.reference").write_bytes(bytes(100_000))
    for age, entry in enumerate((first, second)):
        entry.write(TRUTH)
        os.utime(entry.path, (age, age))
    monkeypatch.setattr(kept, "MOST_BYTES", 2 * first.path.stat().st_size)
    assert first.read()
    third.write(TRUTH)
    assert set(tmp_path.iterdir()) == {first.path, third.path, tmp_path / "notes.reference"}
