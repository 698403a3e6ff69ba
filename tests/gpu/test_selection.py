import time
from functools import partial

import pytest
import torch

from quantserve_kernels.cuda import TritonOps, matmul
from quantserve_kernels.cuda.choices import choices_file, read_choices
from quantserve_kernels.cuda.methods import Method
from quantserve_kernels.cuda.packing import pack
from quantserve_kernels.cuda.selection import Selector
from quantserve_kernels.ops import Unusable
from tests.support.gpu_inputs import SCHEMES, random_weight


class Contest:
    """Candidates that behave as their names say, each taking the seconds given. Unquantized takes 10."""

    def __init__(self, ops, **seconds):
        self.seconds, self.timed = seconds, []
        weight = random_weight(SCHEMES["int4"], 300, 128)
        self.dense, self.packed = weight.dequantize().to(ops.device), pack(ops.gpu, weight, ops.dtype)
        self.methods = [Method(name, self.runner(name), rounds_inputs=name == "rough") for name in seconds]
        self.selector = Selector(ops.gpu, self, ops.guard, self.timer)
        self.selector.add(weight, self.packed)

    def runner(self, name):
        def run(x, weight, bias, out):
            self.last = name
            if name == "crashes":
                raise RuntimeError("out of resources")
            if name == "starves":
                raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
            if name == "dawdles":
                time.sleep(0.3)
            result = x.float() @ self.dense.t() * (1.1 if name == "wrong" or (name == "races" and len(x) > 2) else 1)
            written = 299 if name == "forgets" else 300
            out[:, :written] = result[:, :written]

        return run

    def timer(self, device, calls):
        self.last = None
        calls[0]()
        self.timed.append(self.last)
        return self.seconds.get(self.last, 10)

    def candidates(self, weight, rows):
        return self.methods

    def forget_failure(self):
        pass

    def winner(self, rows):
        return self.selector.method(self.packed, rows).name


@pytest.fixture
def path(ops):
    return choices_file(ops.gpu)


def test_the_fastest_right_candidate_wins(ops, path, caplog):
    contest = Contest(ops, wrong=1, crashes=1, forgets=1, slow=5, quick=3)
    contest.selector.measure(3, path)
    assert [contest.winner(rows) for rows in (1, 2, 3)] == ["quick"] * 3
    assert contest.winner(1000) == "slow"  # never measured, so the first that did not fail
    wrong, crashes, forgets = caplog.messages
    assert "'wrong'" in wrong and "differs from the reference" in wrong
    assert "'crashes'" in crashes and "out of resources" in crashes
    assert "'forgets'" in forgets


def test_with_no_right_candidate_nothing_is_served(ops, path):
    with pytest.raises(Unusable, match="--kernels reference"):
        Contest(ops, wrong=1, crashes=1).selector.measure(1, path)


def test_running_out_of_memory_drops_no_kernel(ops, path, caplog):
    with pytest.raises(RuntimeError, match="ALLOC_FAILED"):
        Contest(ops, starves=1, slow=5).selector.measure(1, path)
    assert not caplog.messages


@pytest.mark.parametrize(("seconds", "winner"), [(4.9, "exact"), (4, "rough")])
def test_rounding_inputs_must_pay(ops, path, seconds, winner):
    contest = Contest(ops, exact=5, rough=seconds)
    contest.selector.measure(1, path)
    assert contest.winner(1) == winner


def test_a_second_start_times_nothing_and_warns_again(ops, path, caplog):
    first, second = Contest(ops, slower=30, slow=20), Contest(ops, slower=30, slow=20)
    for contest in first, second:
        contest.selector.measure(2, path)
    assert first.timed and not second.timed and second.winner(2) == "slow"
    assert caplog.text.count("slower than unquantized") == 2


@pytest.mark.parametrize(
    "damage", [lambda text: text.replace("quick", "wrong"), lambda text: text[:9], lambda _: "[1]"]
)
def test_a_bad_file_of_choices_is_not_trusted(ops, path, damage):
    Contest(ops, quick=3).selector.measure(1, path)
    path.write_text(damage(path.read_text()))
    contest = Contest(ops, wrong=1, quick=3)
    contest.selector.measure(1, path)
    assert contest.winner(1) == "quick"
    assert [choice.method for choice in read_choices(path).values()] == ["quick"]


def test_a_cache_that_cannot_be_written_only_warns(ops, tmp_path, caplog):
    (tmp_path / "file").touch()
    Contest(ops, quick=3).selector.measure(1, tmp_path / "file" / "choices.json")
    assert "XDG_CACHE_HOME" in caplog.text


def test_a_winner_that_fails_with_more_rows_is_dropped_for_all(ops, path):
    for _ in "cold", "warm":
        contest = Contest(ops, slow=5, races=1)
        contest.selector.measure(4, path)
        assert [contest.winner(rows) for rows in (1, 2, 4)] == ["slow"] * 3


def test_timing_stops_at_the_deadline_and_checking_does_not(ops, path, caplog):
    contest = Contest(ops, wrong=1, dawdles=5, quick=3)
    contest.selector.measure(2, path, budget_seconds=0.2)
    assert not contest.timed and contest.winner(2) == "dawdles"
    assert "Out of time" in caplog.text


@pytest.mark.parametrize("name", ["int4-g32", "w8a8", "fp8"])
def test_the_real_candidates_pass_their_own_check(ops, path, name, caplog, monkeypatch):
    on_gpu = ops.device.type == "cuda"
    if not on_gpu:
        monkeypatch.setattr("quantserve_kernels.cuda.trial.Trial._turns", lambda *_: 1)
    ops.pack(random_weight(SCHEMES[name], *((1040, 2048) if on_gpu else (16, 128))))
    largest = 2048 if on_gpu else 1
    ops.selector.measure(largest, path)
    assert "Dropped" not in caplog.text and len(read_choices(path)) == largest.bit_length()


@pytest.mark.parametrize("pack", [partial(TritonOps.pack_head, may_round=True), TritonOps.pack_embedding])
def test_a_head_is_checked_with_its_float32_results(ops, path, pack, monkeypatch):
    """A kernel that is wrong only for them is dropped at the start, and kept for a layer of the same shape."""
    multiply = matmul.multiply

    def wrong_in_float32(gpu, x, weight, bias, out, **settings):
        multiply(gpu, x, weight, bias, out, **settings)
        out *= 2 if out.dtype == torch.float32 else 1

    monkeypatch.setattr(matmul, "multiply", wrong_in_float32)
    weight = random_weight(SCHEMES["nf4"], 16, 128)
    layer, head = ops.pack(weight), pack(ops, weight)
    ops.selector.measure(1, path, budget_seconds=0)
    assert [ops.selector.method(each, 1).name for each in (layer, head)] == ["tile 16, split 1", "dequantize"]
