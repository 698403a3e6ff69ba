"""GGUF's block types, against the gguf package."""

import gguf
import numpy as np
import pytest
import torch

from quantserve.checkpoint.gguf.types import BLOCK_TYPES
from quantserve.formats.gguf import blocks
from quantserve.formats.gguf.blocks import decode_blocks
from tests.support.fixtures import TINY

# The package lacks these two. This is what ggml's dequantize_row_* give for one block, in halves, with "-" for -1.
ONE_BLOCK = "00385f82c2d9cfeb0fa321d7d982f8bd1045"
FROM_GGML = {
    "Q1_0": (
        "11111-1--1-----1-1----111--11-111111--1111-1-1111111----11---1-1"
        "1----1--111-1-111--11-11-1-----1---111111-1111-1----1---1-1---1-"
    ),
    "Q2_0": "22001--11--2010222-2211222--2-110-1-200201021--1-1220221--0-00-0",
}
QUANTIZED = [name for name, block_type in BLOCK_TYPES.items() if block_type.bits and name not in FROM_GGML]
CENTERED = ["Q4_1", "Q5_1", "Q4_K", "Q5_K"]


def dequantized(name, raw):
    with np.errstate(all="ignore"):
        return torch.from_numpy(gguf.dequantize(raw, gguf.GGMLQuantizationType[name]))


def random_rows(name, rows=7, columns=768):
    """Any bytes at all, except that no weight is infinite."""
    block_type = BLOCK_TYPES[name]
    count = rows * columns // block_type.block_size
    raw = np.random.default_rng(0).integers(0, 256, (2 * count, block_type.block_bytes), dtype=np.uint8)
    return raw[dequantized(name, raw).isfinite().all(1).numpy()][:count].reshape(rows, -1)


def test_the_table_of_types_is_ggmls():
    for kind, sizes in gguf.GGML_QUANT_SIZES.items():
        ours = BLOCK_TYPES[kind.name]
        assert ours.id == kind.value
        if ours.is_served:
            assert (ours.block_size, ours.block_bytes) == sizes


@pytest.mark.parametrize("name", QUANTIZED)
def test_random_blocks_decode_bit_for_bit(name, monkeypatch):
    monkeypatch.setattr(blocks, "_WEIGHTS_AT_ONCE", 3 * 768)
    block_type = BLOCK_TYPES[name]
    raw = random_rows(name)
    if name in CENTERED:  # the minimums' float16 gets the exponent of the scales'
        each = raw.reshape(-1, block_type.block_bytes)
        each[:, 3] = each[:, 3] & 0x83 | each[:, 1] & 0x7C
    before = raw.copy()
    weight = decode_blocks(block_type, torch.from_numpy(raw))
    assert torch.equal(weight.dequantize(), dequantized(name, before))
    assert np.array_equal(raw, before)
    assert int(weight.codes.max()) < len(weight.table) == 2**weight.bits


@pytest.mark.parametrize("name", FROM_GGML)
def test_one_and_two_bits_decode_as_in_ggml(name):
    weight = decode_blocks(BLOCK_TYPES[name], torch.tensor([list(bytes.fromhex(ONE_BLOCK))], dtype=torch.uint8))
    assert (2 * weight.dequantize()[0]).tolist() == [-1 if each == "-" else int(each) for each in FROM_GGML[name]]


@pytest.mark.parametrize("name", CENTERED)
def test_scales_and_minimums_of_any_size_lose_only_float32s_last_bit(name):
    raw = random_rows(name)
    truth = dequantized(name, raw).view(-1, 32)
    weight = decode_blocks(BLOCK_TYPES[name], torch.from_numpy(raw))
    error = (weight.dequantize().view(-1, 32) - truth).abs()
    assert (error <= truth.abs().amax(1, keepdim=True) * 2**-22).all()


@pytest.mark.parametrize(("name", "first"), [("MXFP4", 0), ("MXFP4", 1), ("NVFP4", 0x7F), ("NVFP4", 0xFF)])
def test_the_extreme_scales_of_fp4(name, first):
    raw = random_rows(name)
    raw[:, 0] = first
    assert torch.equal(decode_blocks(BLOCK_TYPES[name], torch.from_numpy(raw)).dequantize(), dequantized(name, raw))


@pytest.mark.parametrize("fixture", ["llama-every-type", "llama-q4_k_m", "qwen35-q4_k_m"])
def test_llama_cpps_own_blocks_decode_bit_for_bit(fixture):
    for tensor in gguf.GGUFReader(TINY.parent / "gguf" / fixture / "model.gguf").tensors:
        name = tensor.tensor_type.name
        raw = np.array(tensor.data).view(np.uint8).reshape(-1, tensor.data.view(np.uint8).shape[-1])
        weight = decode_blocks(BLOCK_TYPES[name], torch.from_numpy(raw))
        values = weight.float() if BLOCK_TYPES[name].is_float else weight.dequantize()
        assert torch.equal(values, dequantized(name, raw)), tensor.name


@pytest.mark.parametrize("name", QUANTIZED)
def test_one_block_or_none(name):
    block_type = BLOCK_TYPES[name]
    raw = torch.from_numpy(random_rows(name))
    whole = decode_blocks(block_type, raw).dequantize()
    size, length = block_type.block_size, block_type.block_bytes
    assert torch.equal(
        decode_blocks(block_type, raw[1:2, length : 2 * length]).dequantize(), whole[1:2, size : 2 * size]
    )
    assert decode_blocks(block_type, raw[:0]).shape == (0, 768)
    assert decode_blocks(block_type, raw[:, :0]).shape == (7, 0)
