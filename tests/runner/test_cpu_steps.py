from quantserve import Engine
from quantserve.runner import forward
from quantserve_kernels.cpu import NativeOps
from tests.support.fixtures import TINY

PROMPTS = [[5, 6, 7] * length for length in (1, 2, 13, 3)]
SMALL = {"device": "cpu", "verify": False, "max_num_batched_tokens": 8, "max_model_len": 64, "max_num_seqs": 4}


def test_steps_with_prompts_are_recorded_and_a_dropped_one_is_recorded_again(monkeypatch):
    recorded, capture = [], NativeOps.capture
    monkeypatch.setattr(NativeOps, "capture", lambda ops, step: recorded.append(step.args[1]) or capture(ops, step))
    monkeypatch.setattr(forward, "_MOST_GRAPHS", 2)
    answers = []
    for is_eager in True, False:
        with Engine(TINY / "ct-w4a16", enforce_eager=is_eager, enable_prefix_caching=False, **SMALL) as engine:
            answers.append([engine.generate(each, max_tokens=4, seed=0, logprobs=0) for each in PROMPTS * 2])
    assert answers[0] == answers[1]
    assert recorded.count((3, 1, 3)) == 2  # the first prompt
    assert recorded.count((8, 1, 8)) == 4  # once for each prompt, though one has four such chunks
