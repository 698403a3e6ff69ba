"""Folders as they arrive: sharded, incomplete, damaged or hostile."""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors
import torch

from quantserve.checkpoint import open_checkpoint
from quantserve.errors import CheckpointError
from tests.support.checkpoints import editing_json, editing_tensors, save

FIXTURES = Path(__file__).parents[1] / "fixtures"
INDEX = "model.safetensors.index.json"
TENSORS = {
    "a.weight": torch.arange(24.0).view(4, 6).bfloat16(),
    "a.scale": torch.tensor(2.0),
    "a_b.weight": torch.arange(30, dtype=torch.int32).view(3, 5, 2),
    "empty": torch.zeros(0, 4),
}


def problems_of(folder):
    try:
        return open_checkpoint(str(folder)).problems
    except CheckpointError as error:
        return error.problems


def assert_refused(folder, code, words):
    (problem,) = problems_of(folder)
    assert problem.code == code and words in problem.message, problem


def write_raw(folder, header, length=None, data=bytes(16)):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    (folder / "config.json").write_text("{}")
    (folder / "model.safetensors").write_bytes((length or len(text)).to_bytes(8, "little") + text + data)


def entry(start, stop, shape=None, dtype="U8"):
    return {"dtype": dtype, "shape": shape or [stop - start], "data_offsets": [start, stop]}


@pytest.mark.parametrize("shards", [1, 3])
def test_tensors_and_slices_read_back(shards, tmp_path):
    save(tmp_path, {}, TENSORS, shards)
    checkpoint = open_checkpoint(str(tmp_path))
    assert all(torch.equal(checkpoint.read(name), tensor) for name, tensor in TENSORS.items())
    assert torch.equal(checkpoint.read("a_b.weight", range(1, 3), range(2, 4)), TENSORS["a_b.weight"][1:3, 2:4])
    assert set(checkpoint.under("a")) == {"weight", "scale"}
    with pytest.raises(IndexError):
        checkpoint.read("a.weight", range(2, 5))


@pytest.mark.parametrize(
    ("name", "rows", "columns"),
    [
        ("matrix", range(0, 4, 2), None),
        ("matrix", None, range(5, 0, -1)),
        ("matrix", range(-1, 2), None),
        ("matrix", None, range(7)),
        ("vector", range(4), range(1)),
        ("scalar", range(1), None),
    ],
)
def test_a_range_that_is_no_slice_of_the_tensor_is_refused(tmp_path, name, rows, columns):
    save(tmp_path, {}, {"matrix": torch.ones(4, 6), "vector": torch.ones(4), "scalar": torch.ones(())})
    with pytest.raises(IndexError):
        open_checkpoint(str(tmp_path)).read(name, rows, columns)


def test_the_fingerprint_follows_the_contents_and_not_the_place(tmp_path):
    def fingerprint(name):
        return open_checkpoint(str(tmp_path / name)).fingerprint

    for name, shards in [("one", 1), ("copy", 2), ("changed", 1)]:
        save(tmp_path / name, {}, TENSORS, shards)
    with editing_tensors(tmp_path / "changed") as tensors:
        tensors["a.scale"] += 1
    assert fingerprint("one") == fingerprint("copy") != fingerprint("changed")


def test_every_bad_shard_is_reported_at_once(tmp_path):
    save(tmp_path, {}, TENSORS, 4)
    first, second, third, _ = sorted(tmp_path.glob("*.safetensors"))
    first.unlink()
    os.truncate(second, second.stat().st_size - 1)
    third.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    problems = problems_of(tmp_path)
    assert [problem.code for problem in problems] == ["missing_file", "truncated_file", "lfs_pointer"]
    assert all(file.name in problem.message for file, problem in zip((first, second, third), problems, strict=True))


def test_shards_are_counted_even_without_an_index(tmp_path):
    save(tmp_path, {}, TENSORS, 3)
    (tmp_path / INDEX).unlink()
    assert set(open_checkpoint(str(tmp_path)).tensors) == set(TENSORS)
    (tmp_path / "model-00003-of-00003.safetensors").unlink()
    assert_refused(tmp_path, "missing_file", "model-00003-of-00003.safetensors")


def test_an_index_left_over_from_the_unquantized_model_is_ignored(tmp_path):
    save(tmp_path, {}, TENSORS)
    (tmp_path / INDEX).write_text('{"weight_map": {"x": "model-00001-of-00002.safetensors"}}')
    assert problems_of(tmp_path) == []


def test_a_lone_weight_file_may_have_any_name_but_two_are_ambiguous(tmp_path):
    save(tmp_path, {}, TENSORS)
    file = (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-128g.safetensors")
    assert problems_of(tmp_path) == []
    shutil.copy(file, tmp_path / "gptq_model-8bit-128g.safetensors")
    assert_refused(tmp_path, "ambiguous_files", "gptq_model-8bit-128g")


@pytest.mark.parametrize("path", ["../outside.safetensors", "sub/../../outside.safetensors", "..\\x", "a\0b", None])
def test_the_index_cannot_leave_the_folder(path, tmp_path):
    save(tmp_path, {}, TENSORS)
    outside = (tmp_path / "model.safetensors").rename(tmp_path / "outside.safetensors")
    save(tmp_path / "model", {}, TENSORS, 2)
    with editing_json(tmp_path / "model", INDEX) as index:
        index["weight_map"]["a.weight"] = path or str(outside)
    assert_refused(tmp_path / "model", "unsafe_path", INDEX)


@pytest.mark.parametrize(
    ("file", "code", "words"),
    [
        ("mmproj-F16.gguf", "unsupported_format", "not taken for a model"),
        ("model.Q8_0.gguf.part1of2", "unsupported_format", "`cat`"),
        ("last.ckpt", "unsupported_format", "name it pytorch_model.bin"),
        ("__0_0.distcp", "unsupported_format", "merge-weights"),
        ("mp_rank_00_model_states.pt", "unsupported_format", "zero_to_fp32"),
        ("openvino_model.bin", "unsupported_format", "another runtime"),
        ("training_args.bin", "missing_file", "model.safetensors"),
        ("adapter_config.json", "unsupported_format", "LoRA"),
        ("README.md", "missing_file", "model.safetensors"),
        ("model.safetensors", "missing_config", "config.json"),
    ],
)
def test_a_folder_without_a_model_says_what_it_holds(file, code, words, tmp_path):
    (tmp_path / file).write_text("{}")
    assert_refused(tmp_path, code, words)


def test_a_path_that_is_no_folder_is_explained(tmp_path):
    assert_refused(tmp_path / "absent", "model_not_found", "no such folder")
    assert_refused(FIXTURES / "tiny/base/model.safetensors", "model_not_found", "is a file")
    assert_refused(tmp_path / "model.gguf", "model_not_found", "no such file")


@pytest.mark.parametrize("text", ["", "{", "[]", '{"a": 1,}', pytest.param("[" * 100_000, id="deep")])
def test_a_broken_config_is_named(text, tmp_path):
    save(tmp_path, {}, TENSORS)
    (tmp_path / "config.json").write_text(text)
    assert_refused(tmp_path, "invalid_config", "config.json")


def test_a_pipe_in_place_of_a_file_does_not_hang(tmp_path):
    save(tmp_path, {}, TENSORS, 2)
    (tmp_path / "model-00001-of-00002.safetensors").unlink()
    os.mkfifo(tmp_path / "model-00001-of-00002.safetensors")
    assert_refused(tmp_path, "missing_file", "model-00001")
    assert open_checkpoint(str(tmp_path)).unreadable == {"a.weight", "a.scale"}


def test_a_file_that_shrinks_after_it_was_checked_is_an_error(tmp_path):
    save(tmp_path, {}, TENSORS)
    checkpoint = open_checkpoint(str(tmp_path))
    os.truncate(tmp_path / "model.safetensors", checkpoint.tensors["a.weight"].offset + 1)
    with pytest.raises(CheckpointError, match="ends early"):
        checkpoint.read("a.weight")


@pytest.mark.parametrize(
    ("header", "length", "code", "words"),
    [
        ({}, 2**63, "corrupt_file", "claims a header"),
        ({}, 10_000, "truncated_file", "truncated"),
        ({"a": entry(0, 8), "b": entry(7, 16)}, None, "corrupt_file", "a and b overlap"),
        ({"a": entry(0, 17)}, None, "truncated_file", "truncated"),
        ({"a": entry(-8, 8)}, None, "corrupt_file", "invalid offsets"),
        ({"a": entry(0, 8, [2**59, 2**59])}, None, "corrupt_file", "between its offsets"),
        ({"a": entry(0, 8, dtype="F4")}, None, "corrupt_file", "F4"),
        (b'{"a": 1, "a": 2}', None, "corrupt_file", "twice"),
        pytest.param(b"[" * 100_000, None, "corrupt_file", "recursion", id="deep"),
    ],
)
def test_a_bad_header_is_refused(header, length, code, words, tmp_path):
    write_raw(tmp_path, header, length)
    assert_refused(tmp_path, code, words)


def test_fuzzed_headers_are_refused_or_agree_with_safetensors(tmp_path):
    save(tmp_path, {}, TENSORS)
    file, rng, agreed = tmp_path / "model.safetensors", random.Random(0), 0
    intact = file.read_bytes()
    tokens = [b"-1", b"1e9", b"null", b"true", b"[]", b"{}", b'"', b"9" * 30, b"\xff", b"\\ud800", b"0", b"4", b" "]
    for _ in range(800):
        data = bytearray(intact)
        for _ in range(rng.randint(1, 3)):
            at, token = rng.randrange(len(data)), rng.choice([*tokens, rng.randbytes(1)])
            data[at : at + rng.choice([len(token)] * 8 + [0, len(data)])] = token
        file.write_bytes(data)
        checkpoint = open_checkpoint(str(tmp_path))
        assert all(file.name in problem.message for problem in checkpoint.problems)
        ours = {name: checkpoint.read_bytes(name, info.nbytes) for name, info in checkpoint.tensors.items()}
        try:
            theirs = {name: bytes(tensor["data"]) for name, tensor in safetensors.deserialize(bytes(data))}
        except safetensors.SafetensorError:
            continue
        if not checkpoint.problems:
            assert ours == theirs
            agreed += 1
    assert agreed > 25


def test_recognizing_every_format_imports_no_torch():
    script = """
import sys
from quantserve.checkpoint import open_checkpoint
from quantserve.formats import check_quantization, describe_weight
for folder in sys.argv[1:]:
    checkpoint = open_checkpoint(folder)
    assert not check_quantization(checkpoint, None)[1] and checkpoint.fingerprint
    describe_weight(checkpoint, "model.layers.0.self_attn.o_proj", (128, 128), "int4")
assert not {"torch", "numpy", "huggingface_hub"} & set(sys.modules)
"""
    folders = [
        str(file.parent) for kind in ("tiny", "meta") for file in FIXTURES.glob(f"{kind}/*/expected.safetensors")
    ]
    subprocess.run([sys.executable, "-c", script, *folders], check=True)
