from quantserve import Engine
from quantserve.runner import forward
from tests.support.fixtures import TINY

PROMPTS = [[5, 6, 7] * length for length in (1, 2, 13, 3)]
SMALL = {"device": "cpu", "verify": False, "max_num_batched_tokens": 8, "max_model_len": 64, "max_num_seqs": 4}


def test_steps_with_prompts_are_recorded_and_a_dropped_one_is_recorded_again(monkeypatch):
    recorded, capture = [], forward.Forward._capture
    monkeypatch.setattr(forward.Forward, "_capture", lambda *given: recorded.append(given[1]) or capture(*given))
    monkeypatch.setattr(forward, "_MOST_GRAPHS", 2)
    answers = []
    for is_eager in True, False:
        with Engine(TINY / "ct-w4a16", enforce_eager=is_eager, enable_prefix_caching=False, **SMALL) as engine:
            answers.append([engine.generate(each, max_tokens=4, seed=0, logprobs=0) for each in PROMPTS * 2])
    assert answers[0] == answers[1]
    assert recorded.count((3, 1, 3)) == 2  # the first prompt
    assert recorded.count((8, 1, 8)) == 4  # once for each prompt, though one has four such chunks


def test_a_recorded_head_and_sampler_give_the_tokens_of_eager_ones():
    settings = [{"temperature": 0}, {"seed": 1, "top_p": 0.9}, {"seed": 2, "frequency_penalty": 2.0, "n": 2}]
    answers = []
    for is_eager in True, False:
        with Engine(TINY / "ct-w4a16", enforce_eager=is_eager, **SMALL) as engine:
            answers.append([engine.generate(PROMPTS[2], max_tokens=20, ignore_eos=True, **each) for each in settings])
            graphs = engine._replica.engine._core.ranks._rank._runner._sampling_graphs
    assert answers[0] == answers[1]
    assert {kind.is_penalized for kind in graphs._graphs} == {True, False}
