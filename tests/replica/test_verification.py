"""Planted faults fail verification, and say where; healthy checkpoints pass."""

import shutil
from dataclasses import replace

import pytest
import torch
import transformers as tf

from quantserve import Engine
from quantserve.checkpoint import side_files
from quantserve.errors import VerificationError
from quantserve.options import make_options
from quantserve.ranks import start
from quantserve.ranks.launcher import ProcessLauncher
from quantserve.replica import assemble
from quantserve.replica.replica import Replica
from quantserve.runner.last_samples import LastSamples
from quantserve_kernels.cpu import NativeOps
from quantserve_kernels.weight import QuantWeight
from tests.support import encoders
from tests.support.checkpoints import editing_tensors, write_checkpoint
from tests.support.fixtures import SMOL, TINY, layout
from tests.support.tiny_models import save_tiny_model

SMALL = {"max_model_len": 256, "max_num_seqs": 4, "device": "cpu", "distributed_executor_backend": "mp"}


def outcomes(model, **options):
    with Replica(make_options(model, verify=False, **{**SMALL, **options}), wants_report=True) as replica:
        return {finding.check: finding.outcome for finding in replica.report.findings}


@pytest.fixture(scope="module")
def gptq(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gptq")
    write_checkpoint(folder, tf.AutoModelForCausalLM.from_pretrained(SMOL), encoders.gptq(group=32, symmetric=False))
    for file in side_files(SMOL).glob("tokenizer*"):
        shutil.copy(file, folder)
    return folder


def test_a_healthy_checkpoint_passes_and_the_users_checks_count(gptq):
    checks = [
        {"prompt": "The days of the week are Monday, Tuesday, Wednesday,", "contains": "Friday"},
        {"messages": [{"role": "user", "content": "What is the capital of Italy?"}], "contains": "Rome"},
        {"prompt": "The capital of France is", "contains": "Oslo", "maxTokens": 4},
    ]
    found = outcomes(gptq, verify_checks=checks)
    assert found.pop("your check 3") == "failed"
    assert list(found.values()) == ["passed"] * 7


def swap_nibbles(name, tensor):
    return (tensor & 0x0F0F0F0F) << 4 | tensor >> 4 & 0x0F0F0F0F if name.endswith("qweight") else tensor


def interleave_rope(name, tensor):
    if not ("q_proj" in name or "k_proj" in name) or name.endswith("g_idx"):
        return tensor
    shifts = torch.arange(0, 32, 4, dtype=torch.int32)
    columns = (tensor[..., None] >> shifts & 15).flatten(1) if name.endswith("qzeros") else tensor
    columns = columns.unflatten(1, (-1, 2, 32)).transpose(2, 3).flatten(1)
    return (columns.unflatten(1, (-1, 8)) << shifts).sum(-1).int() if name.endswith("qzeros") else columns.contiguous()


def raise_zero_points(name, tensor):
    """In asymmetric groups. In symmetric ones the shift is noticed before anything loads."""
    return tensor + 0x11111111 if name.endswith("qzeros") else tensor


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (raise_zero_points, r"English text: It costs [\d.]+ bits per byte, over --max-bits-per-byte 2"),
        (swap_nibbles, "English text: It costs"),
        (interleave_rope, "copying: .* RoPE order"),
    ],
)
def test_a_misread_checkpoint_fails(gptq, tmp_path, fault, message):
    shutil.copytree(gptq, tmp_path, dirs_exist_ok=True)
    with editing_tensors(tmp_path) as tensors:
        tensors.update({name: fault(name, tensor) for name, tensor in tensors.items()})
    with pytest.raises(VerificationError, match=message) as failure:
        Engine(tmp_path, **SMALL)
    assert "--no-verify" in str(failure.value)
    assert failure.value.report()["bits_per_byte"] > 1


def test_a_wrong_kernel_scale_fails_and_its_layer_is_named(monkeypatch):
    pack, down_projections = NativeOps.pack, []

    def faulty(self, weight):
        if isinstance(weight, QuantWeight) and weight.shape == (128, 384):
            down_projections.append(weight)
            weight = replace(weight, scales=weight.scales * (3 if len(down_projections) == 2 else 1))
        return pack(self, weight)

    monkeypatch.setattr(NativeOps, "pack", faulty)
    with pytest.raises(VerificationError, match=r"over --max-kl 0.1. The first layer that diverges is layer 1"):
        Engine(TINY / "ct-w4a16", **SMALL)


def test_a_fault_in_recorded_steps_alone_fails(monkeypatch):
    capture = NativeOps.capture

    def faulty(self, step):
        replay = capture(self, step)
        return lambda: replay().flip(-1)

    monkeypatch.setattr(NativeOps, "capture", faulty)
    with pytest.raises(VerificationError, match="No single layer diverges in prefill"):
        Engine(TINY / "ct-w4a16", **SMALL)


def test_a_token_lost_between_steps_fails(monkeypatch):
    monkeypatch.setattr(assemble, "runs_ahead", lambda *_: True)
    assert outcomes(TINY / "ct-w4a16")["reference"] == "passed"
    monkeypatch.setattr(LastSamples, "keep", lambda *_: None)
    assert outcomes(TINY / "ct-w4a16")["reference"] == "failed"


def test_a_dropped_all_reduce_fails(monkeypatch):
    monkeypatch.setattr(start, "ProcessLauncher", lambda: ProcessLauncher("tests.support.faulty_forker"))
    with pytest.raises(VerificationError, match="The first layer that diverges is layer 0"):
        Engine(TINY / "gptq-4bit", **SMALL, **layout(2, 1))


def test_a_nan_in_the_checkpoint_fails_unless_only_a_warning_is_asked_for(tmp_path):
    save_tiny_model(tmp_path, "llama")
    with editing_tensors(tmp_path) as tensors:
        tensors["model.layers.1.mlp.up_proj.weight"][3, 3] = torch.nan
    with pytest.raises(VerificationError, match=r"checkpoint is damaged.*not finite is layer 1"):
        Engine(tmp_path, **SMALL)
    with Engine(tmp_path, **SMALL, verify_warn_only=True) as engine:
        assert not engine._replica.report.summary()["passed"]


@pytest.mark.parametrize("name", sorted(folder.name for folder in TINY.iterdir() if folder.is_dir()))
def test_every_fixture_passes_and_language_checks_are_skipped(name):
    assert list(outcomes(TINY / name).values()) == ["passed"] * 2 + ["skipped"] * 3


@pytest.mark.parametrize(
    "options",
    [{"max_model_len": 2}, {"max_model_len": 20}, layout(2, 2), {"speculative_config": {"model": TINY / "base"}}],
)
def test_other_ways_of_serving_pass(options):
    assert outcomes(TINY / "gptq-4bit", **options)["reference"] == "passed"
