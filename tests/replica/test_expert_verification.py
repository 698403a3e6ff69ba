"""A fault in a router or in any one expert fails verification, which says where. A flipped near tie does not."""

import itertools
from dataclasses import replace

import pytest
import torch

from quantserve import Engine
from quantserve.engine.ranks import RankCalls
from quantserve.errors import QuantServeError, VerificationError
from quantserve.models import reference
from quantserve.models.architectures import qwen3_moe
from quantserve.models.blocks.experts import probe
from quantserve.models.blocks.experts.layer import Experts
from quantserve.models.blocks.mlp.spec import read_mlp
from quantserve.options import make_options
from quantserve.replica.replica import Replica
from quantserve.replica.verification.experts import check_experts
from quantserve.runner.rank import Rank
from quantserve_kernels.cpu import NativeOps
from quantserve_kernels.routing import Scoring
from tests.support.checkpoints import editing_tensors
from tests.support.fixtures import EXPERTS, layout
from tests.support.threaded_ranks import plan_for
from tests.support.tiny_models import save_tiny_model

SMALL = {"max_model_len": 256, "max_num_seqs": 4, "device": "cpu", "distributed_executor_backend": "mp"}
SIZES = {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "norm_topk_prob": True}
UNUSED = 7  # no token chooses this expert of `folder`


def save_experts(folder, **changes):
    """A Qwen3-MoE whose experts' outputs are as large as their inputs."""
    save_tiny_model(folder, "qwen3_moe", **SIZES | changes)
    with editing_tensors(folder) as tensors:
        for name, tensor in tensors.items():
            if ".experts." in name:
                tensor /= tensor.std() * tensor.shape[1] ** 0.5


def findings(model, **options):
    with Replica(make_options(model, verify=False, **SMALL | options), wants_report=True) as replica:
        return {finding.check: finding for finding in replica.report.findings}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Every feature of the block: a sigmoid router with groups, a bias and a factor, and a shared expert.

    The experts weigh little in the residual, so that their faults stay under --max-kl.
    """
    save_experts(tmp_path)
    with editing_tensors(tmp_path) as tensors:
        for name in [name for name in tensors if "down_proj" in name]:
            tensors[name] *= 0.05
        for mlp in ("model.layers.0.mlp", "model.layers.1.mlp"):
            tensors[f"{mlp}.bias"] = (0.02 * torch.randn(12)).index_fill(0, torch.tensor(UNUSED), -2)
            for matrix in ("gate_proj", "up_proj", "down_proj"):
                tensors[f"{mlp}.shared.{matrix}.weight"] = tensors[f"{mlp}.experts.0.{matrix}.weight"].flip(0)
    read_experts = qwen3_moe.read_experts

    def read_all_features(decoder, module, **sizes):
        spec = read_experts(decoder, module, **sizes)
        return replace(
            spec,
            routing=replace(spec.routing, scoring=Scoring.SIGMOID, scale=2.5, groups=3, top_groups=2),
            choice_bias=decoder.inventory.vector(f"{module}.bias", 12),
            shared=read_mlp(decoder, f"{module}.shared", width=96),
        )

    monkeypatch.setattr(qwen3_moe, "read_experts", read_all_features)
    return tmp_path


def plant(monkeypatch, fault):
    """In the serving path, the block of layer 1 is built from `fault(spec)`."""
    build = Experts.__init__

    def faulty(self, spec, loader):
        build(self, fault(spec) if "layers.1." in spec.router.stored.module else spec, loader)

    monkeypatch.setattr(Experts, "__init__", faulty)


def with_unused(matrices, matrix):
    return replace(matrices, whole=(*matrices.whole[:UNUSED], matrix, *matrices.whole[UNUSED + 1 :]))


def swap_one_gate_and_up(spec):
    gate, up = spec.gate.whole[UNUSED], spec.up.whole[UNUSED]
    return replace(spec, gate=with_unused(spec.gate, up), up=with_unused(spec.up, gate))


def routing(**changes):
    return lambda spec: replace(spec, routing=replace(spec.routing, **changes))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (swap_one_gate_and_up, "expert 7 is "),
        (lambda spec: replace(spec, down=with_unused(spec.down, spec.down.whole[0])), "expert 7 is "),
        (lambda spec: replace(spec, gate=spec.up, up=spec.gate), "expert 0 (like 11 more) is "),
        (routing(scale=1.0), "rank 0's router gives expert "),
        (routing(scale=2.5**2), "rank 0's router gives expert "),
        (routing(normalize=False), "rank 0's router gives expert "),
        (routing(top_groups=3), "rank 0's router chooses experts "),
        (lambda spec: replace(spec, choice_bias=None), "rank 0's router chooses experts "),
        (lambda spec: replace(spec, shared=None), "the router and each expert are right, but their sum"),
    ],
)
def test_a_fault_under_max_kl_is_named(folder, monkeypatch, fault, message):
    plant(monkeypatch, fault)
    found = findings(folder, quantization="int4")
    assert (found["reference"].outcome, found["experts"].outcome) == ("passed", "failed")
    assert found["experts"].detail.startswith(f"In layer 1, {message}")


def test_a_bias_that_leaks_into_the_weights_fails(folder, monkeypatch):
    route = NativeOps.route

    def leaking(self, logits, routing, bias, *rest):
        choices = route(self, logits, routing, bias, *rest)
        scores = (logits.sigmoid() + bias).gather(1, choices.experts.long())
        return choices._replace(weights=routing.scale * scores / scores.sum(1, keepdim=True))

    monkeypatch.setattr(NativeOps, "route", leaking)
    with pytest.raises(VerificationError, match=r"failed.\n- experts: In layer 0, .* the weight .* 2 of 2 layers"):
        Engine(folder, **SMALL, enforce_eager=True)


class UnjoinedRanks:
    """Real ranks in this process. The probe needs no collective."""

    def __init__(self, plan):
        self.ranks = [Rank(plan, index, "cpu") for index in range(len(plan.ranks))]
        self.truths, hidden = {}, None
        for stage in range(plan.pipeline):
            (part,) = filter(None, self.call(RankCalls.reference, stage, [[1, 2, 3]], hidden))
            self.truths |= part.experts
            hidden = part.hidden
        self.call(RankCalls.load, 16)

    def call(self, method, *arguments):
        return [getattr(rank, method.__name__)(*arguments) for rank in self.ranks]


@pytest.mark.parametrize(
    ("tensor", "pipeline", "by_expert", "faulty_rank"), [(3, 1, False, 2), (3, 1, True, 1), (2, 2, True, 3)]
)
def test_a_fault_on_one_rank_is_named(folder, monkeypatch, tensor, pipeline, by_expert, faulty_rank):
    ranks = UnjoinedRanks(plan_for(folder, tensor, pipeline, device="cpu", enable_expert_parallel=by_expert))
    assert check_experts(ranks, ranks.truths).outcome == "passed"
    for fault, message in ((swap_one_gate_and_up, "expert 7 is"), (routing(scale=1.0), f"rank {faulty_rank}'s router")):
        with monkeypatch.context() as patch:
            plant(patch, fault)
            ranks.ranks[faulty_rank].load(16)
        assert check_experts(ranks, ranks.truths).detail.startswith(f"In layer 1, {message}")


@pytest.mark.parametrize(
    ("tensor", "value", "quantization", "message"),
    [
        ("experts.7.up_proj.weight", torch.nan, None, "In layer 1, expert 7 gives NaN or infinity.* is damaged"),
        ("experts.7.down_proj.weight", torch.inf, None, "In layer 1, expert 7 gives NaN or infinity.* is damaged"),
        ("experts.7.gate_proj.weight", -torch.inf, "int4", r"layers\.1\.mlp\.experts\.7\.gate_proj"),
        ("gate.weight", torch.nan, None, "In layer 1, the router .* is damaged"),
    ],
)
def test_a_damaged_checkpoint_is_named(folder, tensor, value, quantization, message):
    with editing_tensors(folder) as tensors:
        tensors[f"model.layers.1.mlp.{tensor}"][3, 3] = value
    with pytest.raises(QuantServeError, match=message):
        Engine(folder, **SMALL, quantization=quantization)


@pytest.mark.parametrize("options", [{}, {"kernels": "reference", "dtype": "float16"}])
def test_dead_experts_are_no_fault(folder, options):
    with editing_tensors(folder) as tensors:
        for (expert, factor), matrix in itertools.product(((0, 0), (1, 1e-4)), ("gate", "up", "down")):
            tensors[f"model.layers.1.mlp.experts.{expert}.{matrix}_proj.weight"] *= factor
    assert findings(folder, **options)["experts"].outcome == "passed"


@pytest.mark.parametrize("apart", [0, 1e-7])
def test_ties_in_the_probe_are_no_fault(tmp_path, apart):
    save_experts(tmp_path, num_experts_per_tok=3)
    with editing_tensors(tmp_path) as tensors:  # the third choice is always between twins
        router = tensors["model.layers.1.mlp.gate.weight"]
        router[6:] = router[:6] * (1 + apart * torch.randn(6, 128))
    found = findings(tmp_path, dtype="float32")
    assert found["experts"].outcome == "passed"
    assert apart or found["reference"].outcome == "passed"


def test_near_ties_that_flip_in_the_text_are_no_fault(tmp_path, monkeypatch):
    save_experts(tmp_path, num_experts_per_tok=1, seed=7)
    with editing_tensors(tmp_path) as tensors:
        tensors["lm_head.weight"] *= 6  # as sure of itself as a real model
    found = findings(tmp_path, quantization="int4")
    assert (found["reference"].outcome, found["experts"].outcome) == ("passed", "passed")
    monkeypatch.setattr("quantserve.replica.verification.numerics._FLIPPED_SHARE", 0)
    assert findings(tmp_path, quantization="int4")["reference"].outcome == "failed"


def test_the_reference_reads_an_expert_once_and_the_probe_does_not_change_it(folder, monkeypatch):
    plan = plan_for(folder)
    plain = reference.run_reference(plan.checkpoint, plan.model, [[5, 6, 7]])
    read, counts = reference.Weights._rows, []

    def counting(self, matrix, rows):
        counts.append(len(rows) * len(matrix.columns) if ".experts." in matrix.stored.module else 0)
        return read(self, matrix, rows)

    monkeypatch.setattr(reference.Weights, "_rows", counting)
    probed = reference.run_reference(plan.checkpoint, plan.model, [[5, 6, 7]], probe=probe.ReferenceProbe())
    torch.testing.assert_close(probed.logprobs, plain.logprobs)
    assert 1 <= sum(counts) / (2 * 12 * 3 * 96 * 128) < 1.02


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((path.name, {}) for path in sorted(EXPERTS.glob("qwen3moe-*"))),
        ("qwen3moe-awq", layout(2, 2) | {"enable_expert_parallel": True}),
    ],
)
def test_healthy_checkpoints_pass(name, options):
    found = findings(EXPERTS / name, **options)
    assert [found[check].outcome for check in ("finite logits", "reference", "experts")] == ["passed"] * 3
    assert found["experts"].value < 0.03
