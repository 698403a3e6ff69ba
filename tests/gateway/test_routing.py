import math
from collections import Counter

from quantserve.gateway.routing import MAX_LOAD, Affinity, choose
from quantserve_proto import inference_pb2 as pb

IDLE = dict.fromkeys("abcd", 0)
SYSTEM = "Answer as briefly as you can. " * 20


def chat(*turns, system=SYSTEM):
    messages = [pb.Message(role="system", content=system)]
    messages += [pb.Message(role=("user", "assistant")[i % 2], content=turn) for i, turn in enumerate(turns)]
    return Affinity.of(pb.GenerateRequest(messages=messages))


def test_prompts_that_begin_alike_share_a_replica():
    for make in (
        lambda i: chat(f"Question {i}"),
        lambda i: Affinity.of(pb.GenerateRequest(prompt=f"{SYSTEM}{i}")),
        lambda i: Affinity.of(pb.GenerateRequest(token_ids=[*range(100), i])),
    ):
        assert len({choose(IDLE, make(i)) for i in range(20)}) == 1


def test_one_prompt_under_many_keys_is_spread():
    request = pb.GenerateRequest(prompt=SYSTEM)
    assert {choose(IDLE, Affinity.of(request, bytes([key]))) for key in range(40)} == set(IDLE)


def test_a_conversation_keeps_its_replica_from_a_short_first_turn():
    assert chat("Hi", system="") == chat("Hi", "Hello", "Go on" * 200, system="")


def test_unlike_prompts_spread_and_only_a_lost_replicas_share_moves():
    affinities = [chat(f"Question {i}", system="") for i in range(400)]
    before = [choose(IDLE, affinity) for affinity in affinities]
    after = [choose(dict.fromkeys("abc", 0), affinity) for affinity in affinities]
    assert min(Counter(before)[replica] for replica in IDLE) > 70
    assert all(old in (new, "d") for old, new in zip(before, after, strict=True))


def test_one_hot_prefix_cannot_overload_its_replica():
    loads = dict(IDLE)
    for total in range(1, 200):
        loads[choose(loads, chat(f"Question {total}"))] += 1
        assert max(loads.values()) <= math.ceil(MAX_LOAD * total / len(loads))


def test_overflow_is_spread_by_conversation():
    loads = IDLE | {choose(IDLE, chat("")): 10}
    first = [choose(loads, chat(f"Question {i}")) for i in range(30)]
    assert len(set(first)) == 3
    assert first == [choose(loads, chat(f"Question {i}", "Answer", "More")) for i in range(30)]


def test_batches_to_embed_leave_no_replica_idle():
    loads = dict(IDLE)
    for _ in range(2 * len(loads)):
        loads[choose(loads, None)] += 1
        assert max(loads.values()) - min(loads.values()) <= 1
