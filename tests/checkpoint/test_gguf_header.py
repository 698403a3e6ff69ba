"""GGUF headers: sound ones against the gguf package's reader, and cut or lying ones."""

import random
import shutil
import struct
import tracemalloc
from contextlib import contextmanager

import gguf
import numpy as np
import pytest

from quantserve.checkpoint import open_checkpoint
from quantserve.checkpoint.files import Files, LocalFiles
from quantserve.checkpoint.gguf import cursor
from quantserve.checkpoint.gguf.header import read_gguf_header
from quantserve.errors import CheckpointError
from tests.support.fixtures import TINY

GGUF = TINY.with_name("gguf")
SPLIT = GGUF / "qwen3moe-q4_k_m-split"
FIRST, SECOND = "model-00001-of-00002.gguf", "model-00002-of-00002.gguf"
U32, STRING, ARRAY = 4, 8, 9


class OneFile(Files):
    """Its data, and then zeros up to its size."""

    def __init__(self, data, size=None):
        self.data, self.length, self.reads = bytes(data), size or len(data), []

    def names(self):
        return ["model.gguf"]

    def size(self, name):
        return self.length

    @contextmanager
    def open(self, name):
        def read_into(offset, buffer):
            assert offset + len(buffer) <= self.length
            self.reads.append(len(buffer))
            piece = self.data[offset : offset + len(buffer)]
            buffer[: len(piece)] = piece

        yield read_into


def read(data, size=None):
    return read_gguf_header(OneFile(data, size), "model.gguf")


def string(text):
    data = text if isinstance(text, bytes) else text.encode()
    return struct.pack("<Q", len(data)) + data


def key(name, kind, value):
    return string(name) + struct.pack("<I", kind) + (struct.pack("<I", value) if kind == U32 else value)


def entry(name, shape=(8,), kind=0, offset=0):
    return string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def raw(keys=(), tensors=(), version=3, counts=None):
    start = struct.pack("<4sIQQ", b"GGUF", version, *(counts or (len(tensors), len(keys))))
    return start + b"".join([*keys, *tensors]) + bytes(256)


def write(path, add, architecture="llama", **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    add(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def add_everything(writer):
    writer.add_custom_alignment(64)
    for kind in gguf.GGUFValueType:
        values = {"STRING": ["", "é 語", "x" * 70], "BOOL": [True, False], "FLOAT32": [0.1], "FLOAT64": [0.1]}
        some = values.get(kind.name, [-100, 7] if kind.name.startswith("INT") else [200, 7])
        if kind.name != "ARRAY":
            writer.add_key_value(f"one.{kind.name}", some[0], kind)
            writer.add_key_value(f"many.{kind.name}", some, gguf.GGUFValueType.ARRAY, sub_type=kind)
    writer.add_tensor("vector", np.ones(3, np.float32))
    writer.add_tensor("experts", np.ones((2, 3, 36), np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q4_0)
    writer.add_tensor("halves", np.ones((4, 8), np.float16))


def assert_as_the_package_reads(path):
    ours, theirs = read_gguf_header(LocalFiles(path.parent), path.name), gguf.GGUFReader(path)
    keys = {name: field.contents() for name, field in theirs.fields.items() if not name.startswith("GGUF.")}
    assert repr(ours.keys) == repr(keys)  # which tells 1 from True, and holds for NaN
    assert [(t.name, t.shape, t.type.name, t.offset, t.nbytes) for t in ours.tensors.values()] == [
        (t.name, tuple(t.shape[::-1]), t.tensor_type.name, t.data_offset, t.n_bytes) for t in theirs.tensors
    ]


def assert_refused(model, code, *words):
    with pytest.raises(CheckpointError) as caught:
        open_checkpoint(str(model))
    (problem,) = caught.value.problems
    assert problem.code == code and all(word in problem.message for word in words), problem


@pytest.mark.parametrize("path", sorted(GGUF.glob("*/*.gguf")), ids=lambda path: path.parent.name)
def test_llama_cpps_files_read_as_in_the_gguf_package(path):
    assert_as_the_package_reads(path)


@pytest.mark.parametrize("first_read", [64, 65, 77, 100, 1 << 18])
def test_every_type_of_value_wherever_a_read_ends(first_read, tmp_path, monkeypatch):
    monkeypatch.setattr(cursor, "_FIRST_READ", first_read)
    assert_as_the_package_reads(write(tmp_path / "model.gguf", add_everything))


def test_a_long_header_takes_few_reads_and_leaves_the_weights():
    tokens = [f"token {number:040}" for number in range(50_000)]
    array = struct.pack("<IQ", STRING, len(tokens)) + b"".join(map(string, tokens))
    files = OneFile(raw([key("tokens", ARRAY, array)], [entry("big", (1 << 30,))]), size=1 << 33)
    assert read_gguf_header(files, "model.gguf").keys["tokens"] == tokens
    assert len(files.reads) <= 5 and sum(files.reads) < 2 * len(files.data)


@pytest.mark.parametrize("name", ["quantize.imatrix.file", "quantize.imatrix.dataset", "general.name"])
@pytest.mark.parametrize("path", ["C:/Users/José".encode("cp1252"), ("C:/" + "語" * 50).encode()[:127]])
def test_only_a_note_may_be_in_another_encoding_or_cut_within_a_character(name, path):
    header = read(raw([key(name, STRING, string(path)), key("next", U32, 7)]))
    assert header.keys[name].startswith("C:/") and header.keys["next"] == 7
    with pytest.raises(CheckpointError, match="not UTF-8"):
        read(raw([key("tokenizer.chat_template", STRING, string(path))]))


LIES = {
    "tensors": (raw(counts=(1 << 40, 0)), "1,099,511,627,776 tensors"),
    "keys": (raw(counts=(0, 1 << 63)), "keys"),
    "keys of zeros": (raw(counts=(0, 60_000)), "not the name"),
    "name's length": (raw([struct.pack("<Q", 1 << 20)]), "string of 1,048,576 bytes"),
    "string's length": (raw([key("a", STRING, struct.pack("<Q", 1 << 35))]), "string of"),
    "array's length": (raw([key("a", ARRAY, struct.pack("<IQ", 0, 1 << 30))]), "values"),
    "strings' count": (raw([key("a", ARRAY, struct.pack("<IQ", STRING, 1 << 30))]), "values"),
    "nesting": (raw([key("a", ARRAY, struct.pack("<IQ", ARRAY, 1) * 5000)]), "array of arrays"),
    "value's type": (raw([key("a", 13, b"")]), "unknown type 13"),
    "element's type": (raw([key("a", ARRAY, struct.pack("<IQ", 99, 0))]), "unknown type 99"),
    "encoding": (raw([key("a", STRING, string(b"\xff"))]), "UTF-8"),
    "terminal codes": (raw(tensors=[entry("\x1b[2J")]), r"'\x1b[2J' is not the name"),
    "key twice": (raw([key("a", U32, 1)] * 2), "key a twice"),
    "tensor twice": (raw(tensors=[entry("a"), entry("a", offset=32)]), "tensor a twice"),
    "overlap": (raw(tensors=[entry("a", (16,)), entry("b", offset=32)]), "b is at offset 32"),
    "gap": (raw(tensors=[entry("a", kind=1, shape=(32,)), entry("b", offset=128)]), "its place is at 64"),
    "unaligned": (raw(tensors=[entry("a", (3,)), entry("b", offset=12)]), "its place is at 32"),
    "alignment of 0": (raw([key("general.alignment", U32, 0)]), "power of two"),
    "alignment of 24": (raw([key("general.alignment", U32, 24)]), "power of two"),
    "alignment in words": (raw([key("general.alignment", STRING, string("32"))]), "power of two"),
    "rank": (raw(tensors=[entry("a", (1,) * 5)]), "5 dimensions"),
    "empty": (raw(tensors=[entry("a", (0, 1 << 62))]), "empty shape"),
    "part of a block": (raw(tensors=[entry("a", (48, 2), kind=2)]), "whole blocks of Q4_0"),
    "overflow": (raw(tensors=[entry("a", (1 << 32, 1 << 32))]), "truncated"),
    "unknown type": (raw(tensors=[entry("a", kind=139)]), "unknown type 139"),
    "dropped type": (raw(tensors=[entry("a", kind=31)]), "Q4_0_4_4"),
    "version 1": (raw(version=1), "version 1"),
    "version 4": (raw(version=4), "version 4"),
    "before GGUF": (b"tjgg" + bytes(60), "before GGUF"),
    "a web page": (b"<!DOCTYPE html>", "<!DOCTYP"),
    "pointer": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
}


@pytest.mark.parametrize("lie", LIES)
def test_a_lie_in_a_huge_file_is_refused_in_little_memory(lie):
    data, words = LIES[lie]
    tracemalloc.start()
    try:
        with pytest.raises(CheckpointError) as caught:
            read(data, size=1 << 40)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert words in str(caught.value) and peak < 2 << 20


def test_the_limits_hold_for_all_keys_together(monkeypatch):
    monkeypatch.setattr(cursor, "MAX_VALUES", 100)
    monkeypatch.setattr(cursor, "MAX_HEADER_BYTES", 1 << 19)
    with pytest.raises(CheckpointError, match="120 values"):
        read(raw([key(name, ARRAY, struct.pack("<IQ", 0, 60) + bytes(60)) for name in "ab"]))
    with pytest.raises(CheckpointError, match="header of more than"):
        read(raw([key(name, STRING, string("x" * 300_000)) for name in "ab"]))


def test_a_file_cut_anywhere_is_called_truncated(tmp_path):
    data = write(tmp_path / "model.gguf", add_everything).read_bytes()
    for length in range(0, len(data), 3):
        with pytest.raises(CheckpointError, match="truncated"):
            read(data[:length])


def test_a_mutated_header_is_refused_or_read_as_the_gguf_package_reads_it(tmp_path):
    path = write(tmp_path / "model.gguf", add_everything)
    sound = path.read_bytes()
    header_bytes = read(sound).tensors["vector"].offset
    rng = random.Random(0)
    extremes = [struct.pack("<Q", value) for value in (0, 1, 9, 255, 1 << 31, 1 << 32, 1 << 63, (1 << 64) - 1)]
    accepted = 0
    for _ in range(1500):
        data = bytearray(sound)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(header_bytes)
            patch = rng.choice([rng.randbytes(1), rng.choice(extremes), rng.choice(extremes)[:4]])
            data[at : at + rng.choice([len(patch), len(patch), 0, 9])] = patch
        try:
            header = read(data)
        except CheckpointError:
            continue
        if "\N{REPLACEMENT CHARACTER}" in repr(header.keys):  # a note that the package cannot decode
            continue
        accepted += 1
        path.write_bytes(data)
        assert_as_the_package_reads(path)
    assert 30 < accepted < 500


@pytest.mark.parametrize(
    ("architecture", "kind", "words"),
    [("clip", None, "mmproj"), ("clip", "mmproj", "mmproj"), ("llama", "adapter", "Merge"), ("", "imatrix", "matrix")],
)
def test_what_is_not_a_model_is_named(architecture, kind, words, tmp_path):
    path = write(tmp_path / "model.gguf", lambda writer: kind and writer.add_type(kind), architecture)
    assert_refused(path, "unsupported_format", words)


def test_a_big_endian_file_an_unserved_type_and_a_bare_vocabulary(tmp_path):
    path = tmp_path / "model.gguf"
    assert_refused(write(path, add_everything, endianess=gguf.GGUFEndian.BIG), "unsupported_format", "big-endian")
    assert_refused(write(path, lambda writer: None), "missing_tensor", "no tensors")
    path.write_bytes(raw(tensors=[entry("output.weight", (8, 2), kind=24)]))
    assert_refused(path, "unsupported_format", "output.weight as I8", "Q4_K_M")


def replace_in(path, old, new):
    data = path.read_bytes()
    assert old in data
    path.write_bytes(data.replace(old, new, 1))


def test_the_parts_of_a_split_set_must_belong_together(tmp_path):
    def copies(first=FIRST, second=SECOND):
        shutil.copyfile(SPLIT / first, tmp_path / FIRST)
        shutil.copyfile(SPLIT / second, tmp_path / SECOND)

    copies(SECOND, FIRST)
    assert_refused(tmp_path, "mismatched_parts", "part 2 of 2 by its header, but part 1 of 2 by its name")
    copies(FIRST, FIRST)
    assert_refused(tmp_path, "mismatched_parts", SECOND, "part 1 of 2 by its header")

    copies()
    total = b"split.tensors.count" + struct.pack("<Ii", 5, 27)
    replace_in(tmp_path / SECOND, total, total[:-4] + struct.pack("<i", 28))
    assert_refused(tmp_path, "mismatched_parts", "disagree")
    replace_in(tmp_path / FIRST, total, total[:-4] + struct.pack("<i", 28))
    assert_refused(tmp_path, "mismatched_parts", "counts 28", "hold 27")

    copies()
    replace_in(tmp_path / SECOND, b"blk.1.ffn_norm", b"blk.0.ffn_norm")
    assert_refused(tmp_path, "mismatched_parts", "repeats blk.0.ffn_norm")

    copies()
    (tmp_path / SECOND).write_bytes((SPLIT / SECOND).read_bytes()[:-100])
    assert_refused(tmp_path, "truncated_file", SECOND)
    (tmp_path / SECOND).unlink()
    assert_refused(tmp_path / FIRST, "missing_file", SECOND)
    assert_refused((tmp_path / FIRST).rename(tmp_path / "model.gguf"), "mismatched_parts", "published with")
