"""How weights reach the kernels: stacking, pieces, biases, tying, fallbacks, rotations and adaptors."""

import logging
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from quantserve.formats.dense import DenseWeight
from quantserve.models.describe import inventory
from quantserve.models.run import loader
from quantserve_kernels.cpu import NativeOps
from quantserve_kernels.ops import Declined
from quantserve_kernels.reference import ReferenceOps
from tests.support.checkpoints import editing_tensors, random_llama, randomize, write_checkpoint
from tests.support.encoders import bnb_nf4, ct_w8a8, gptq, nvfp4
from tests.support.threaded_ranks import ThreadedRanks, plan_for, reference_logprobs
from tests.support.tiny_models import build_tiny_model, random_tokens
from tests.support.weights import load_whole

TOKENS = random_tokens(20)
CPU = torch.device("cpu")


def assert_right(written, tensor=1, ops=None, **options):
    ranks = ThreadedRanks(plan_for(written.path, tensor, **options), ops)
    for found in (ranks.logprobs(TOKENS), reference_logprobs(ranks.plan, TOKENS)):
        torch.testing.assert_close(found, written.logprobs(TOKENS), atol=2e-3, rtol=0)
    return ranks.models[0]


def blocks(model):
    return [sublayer.block for sublayer in model.stack.sublayers]


def parts(linear):
    return [part for _, branch in linear.branches for part in branch]


def test_only_like_parts_are_stacked(tmp_path):
    written = write_checkpoint(tmp_path, random_llama(), gptq(), per_module={r"0\.self_attn\.v_proj": None})
    attentions = blocks(assert_right(written, 2))[::2]
    assert [[part.weight.shape[0] for part in parts(block.project)] for block in attentions] == [[192, 64], [256]]


@pytest.mark.parametrize("format", [None, gptq(act_order=True), bnb_nf4(double=True)], ids=["dense", "gptq", "bnb"])
def test_large_matrices_load_in_pieces(tmp_path, monkeypatch, format):
    monkeypatch.setattr(loader, "READ_ELEMENTS", 1)
    monkeypatch.setattr(loader, "PART_BYTES", 3 * 128 * 256)
    written = write_checkpoint(tmp_path, random_llama(mlp_bias=True, tie_word_embeddings=True), format)
    model = assert_right(written)
    assert len(parts(blocks(model)[1].project)) >= 3 and len(parts(model.head)) == 3


@pytest.mark.parametrize("format", [ct_w8a8(), gptq()], ids=["int8", "int4"])
@pytest.mark.parametrize("tied", [False, True])
def test_quantized_embedding_and_head(tmp_path, format, tied):
    written = write_checkpoint(tmp_path, random_llama(tie_word_embeddings=tied), format, only="embed_tokens|lm_head")
    table = assert_right(written, 2).embedding.table
    assert (table.dtype == torch.int8) == (format.settings["quant_method"] != "gptq")


@pytest.mark.parametrize("kind", ["qwen2", "qwen3", "qwen3_5"])
def test_other_architectures_quantized(tmp_path, kind):
    assert_right(write_checkpoint(tmp_path, randomize(build_tiny_model(kind)), nvfp4()), 3)


def test_a_tied_head_is_the_embedding(tmp_path):
    plan = plan_for(write_checkpoint(tmp_path, random_llama(tie_word_embeddings=True)).path)
    model = ThreadedRanks(plan, ReferenceOps(CPU, torch.bfloat16)).models[0]
    assert parts(model.head)[0].weight.data_ptr() == model.embedding.table.data_ptr()
    stored = sum(info.nbytes for info in plan.checkpoint.tensors.values())
    assert stored <= plan.ranks[0].weight_bytes < 1.01 * stored


def test_a_bias_that_the_config_does_not_name_is_dropped_only_if_zero(tmp_path):
    written = write_checkpoint(tmp_path, random_llama(), gptq())
    bias = torch.randn(256)
    written.model.model.layers[1].mlp.down_proj.bias = torch.nn.Parameter(bias)
    with editing_tensors(tmp_path) as tensors:
        tensors["model.layers.0.mlp.down_proj.bias"] = torch.zeros(256)
        tensors["model.layers.1.mlp.down_proj.bias"] = bias
    mlps = blocks(assert_right(written, 2))[1::2]
    assert [parts(mlp.down)[0].bias is None for mlp in mlps] == [True, False]


class Choosy(ReferenceOps):
    def __init__(self):
        super().__init__(CPU, torch.float32)
        self.may_round = []

    def pack(self, weight):
        if weight.shape[1] == 512:
            raise Declined("too wide")
        return super().pack(weight)

    def pack_head(self, weight, *, may_round):
        self.may_round.append(may_round)
        return super().pack(weight)


def test_declined_weights_fall_back_and_are_counted(tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        assert assert_right(write_checkpoint(tmp_path, random_llama()), ops=Choosy()).fallbacks == 2
    [record] = caplog.records
    assert "down_proj" in record.message and "too wide" in record.message


def test_the_head_may_be_rounded_only_under_a_quantized_body(tmp_path):
    path, ops = write_checkpoint(tmp_path, random_llama()).path, Choosy()
    for quantization in (None, "int8"):
        ThreadedRanks(plan_for(path, quantization=quantization), ops)
    assert ops.may_round == [False, True]


@dataclass(frozen=True, kw_only=True)
class Disguised(DenseWeight):
    """The same product, stored as a rotated matrix and an adaptor."""

    def _factors(self):
        generator = torch.Generator().manual_seed(0)
        return torch.randn(4, self.shape[1], generator=generator), torch.randn(self.shape[0], 4, generator=generator)

    def load(self, rows, columns):
        down, up = self._factors()
        whole = super().load(*map(range, self.shape)).float() - up @ down
        sylvester = torch.ones(1, 1)
        while len(sylvester) < self.hadamard_size:
            sylvester = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5, sylvester)
        return (whole.unflatten(1, (-1, self.hadamard_size)) @ sylvester).flatten(1)[rows][:, columns]

    def load_low_rank(self, rows, columns):
        down, up = self._factors()
        return down[:, columns], up[rows]


@pytest.mark.parametrize(("size", "tensor"), [(256, 1), (256, 2), (256, 3), (32, 3)])
def test_rotations_and_adaptors(tmp_path, monkeypatch, size, tensor):
    describe = inventory.describe_weight

    def disguise(checkpoint, module, *rest):
        weight = describe(checkpoint, module, *rest)
        if not module.endswith(("k_proj", "o_proj", "up_proj", "down_proj", "lm_head")):
            return weight
        return Disguised(**vars(weight) | {"hadamard_size": size, "has_low_rank": True})

    monkeypatch.setattr(inventory, "describe_weight", disguise)
    assert_right(write_checkpoint(tmp_path, random_llama()), tensor)


def test_an_fp8_cache_takes_the_checkpoints_scales():
    plan = plan_for(Path(__file__).parents[1] / "fixtures/tiny/modelopt-fp8-kv", kv_cache_dtype="fp8")
    model = ThreadedRanks(plan).models[0]
    cache = model.new_cache(dict.fromkeys(model.cache_kinds, 1))[2]
    assert cache.keys.dtype == torch.float8_e4m3fn
    assert cache.value_scale == float(plan.checkpoint.read("model.layers.1.self_attn.v_proj.v_scale"))


def test_a_quantized_embedding_stays_packed_and_is_its_tied_head(tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "READ_ELEMENTS", 1)
    monkeypatch.setattr(loader, "PART_BYTES", 128 * 256)
    plan = plan_for(
        write_checkpoint(tmp_path, random_llama(tie_word_embeddings=True), gptq(), only="embed_tokens").path
    )
    model = ThreadedRanks(plan, NativeOps(torch.bfloat16, 1)).models[0]
    assert len(parts(model.head)) == 3
    assert [part.weight for part in parts(model.head)] == [part.weight for part in model.embedding.parts]
    table = load_whole(plan.model.embedding.stored)
    torch.testing.assert_close(model.embedding(torch.arange(len(table), dtype=torch.int32)), table)
