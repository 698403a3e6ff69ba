"""What one request may add to a step that others' streams wait for."""

import queue
import random
from dataclasses import replace

import pytest

from quantserve.engine import loop
from quantserve.engine.allowances import LEAST_WORK
from quantserve.engine.messages import Request
from quantserve.engine.work import Work
from quantserve.models.describe.caches import FULL
from quantserve.options import make_options
from quantserve.plan import make_plan
from quantserve.replica.backend.choice import Choice
from quantserve.replica.backend.completion import Completion
from quantserve.sampling import Sampling
from tests.support.simulated_ranks import FREE, MODES, VOCABULARY, Simulation, blank_image
from tests.support.tiny_models import save_tiny_model

FOUR_SAMPLES = replace(FREE, sample=LEAST_WORK // 4)
TEXT = random.Random(0).choices(range(7), k=1000)


def most_chunks(simulation):
    return max(map(len, simulation.rows()))


@pytest.mark.parametrize("mode", MODES)
def test_a_stream_shares_its_steps_with_few_of_a_requests_choices(mode):
    simulation = Simulation(mode, requests=32, work=FOUR_SAMPLES)
    choices = [simulation.send([2], 20, group=1) for _ in range(24)]
    simulation.turn(3)
    stream = simulation.send([1], 10)
    while not stream.tokens:
        simulation.turn()
    simulation.ranks.steps.clear()
    while len(stream.tokens) < 6:
        simulation.turn()
    assert most_chunks(simulation) <= 5 and not all(choice.finished for choice in choices)
    simulation.drain()
    assert all(map(simulation.is_right, [stream, *choices]))


@pytest.mark.parametrize("groups", [[1] * 24, [None] * 24, list(range(12)) * 2], ids=["alone", "separate", "pairs"])
def test_a_request_alone_and_many_light_ones_fill_every_step(groups):
    simulation = Simulation(requests=32, work=FOUR_SAMPLES)
    for group in groups:
        simulation.send([2], 5, group=group)
    simulation.drain()
    assert simulation.rows() == [[1] * 24] * 5


@pytest.mark.parametrize(
    ("held_back", "latecomer"),
    [({"prompt": TEXT[:80], "images": [blank_image(0, 64)]}, [3, 4]), ({"prompt": TEXT[:80]}, TEXT[:40])],
    ids=["at_an_image", "with_its_prefix"],
)
def test_a_prompt_that_its_allowance_holds_back_keeps_no_other_request_waiting(held_back, latecomer):
    simulation = Simulation(work=FOUR_SAMPLES, image_tokens=64)
    simulation.send([1], 60)
    for _ in range(4):
        simulation.send([2], 60, group=1)
    simulation.turn(2)
    sibling = simulation.send(**held_back, max_tokens=1, group=1)
    simulation.turn()
    other = simulation.send(latecomer, 1)
    simulation.turn()
    assert other.finished and not sibling.finished
    simulation.drain()
    assert simulation.is_right(sibling)


def test_a_scored_prompt_is_read_in_small_chunks_only_beside_a_stream():
    simulation = Simulation(work=replace(FREE, sample=LEAST_WORK // 21, report=LEAST_WORK // 21))
    simulation.send([1], 3)
    simulation.turn()
    simulation.send(TEXT[:90], 1, prompt_logprobs=0)
    simulation.send(TEXT[100:195], 1)
    simulation.drain()
    assert simulation.rows()[1:4] == [[1, 10, 53], [1, 42, 10], [64]]


def test_chunks_shrink_as_attention_grows():
    work = replace(FREE, attending={1000: LEAST_WORK // 10_000})
    simulation = Simulation(cache={FULL: 200}, longest=1024, work=work)
    simulation.send([1], 200)
    simulation.turn()
    long = simulation.send(TEXT, 1)
    while not long.finished:
        simulation.turn()
    chunks = [rows[1] for rows in simulation.rows()[1:-1]]
    assert chunks == sorted(chunks, reverse=True) and (chunks[0], chunks[-1]) == (63, 10)


def test_steps_go_on_between_arrivals_that_take_long_to_look_up(monkeypatch):
    monkeypatch.setattr(loop, "_INBOX_SECONDS", 0)
    simulation, outputs = Simulation(), queue.SimpleQueue()
    simulation.ranks.check = simulation.ranks.close = lambda: None
    engine = loop.EngineLoop(simulation.core, VOCABULARY, start_grammar=None)

    def send_a_burst(_):  # on the engine's thread, so all of it is there when the inbox is next read
        for _ in range(4):
            engine.submit(Request(prompt=[2], sampling=Sampling(max_tokens=1)), outputs.put)

    engine.submit(Request(prompt=[1], sampling=Sampling(max_tokens=1)), send_a_burst)
    for _ in range(4):
        outputs.get(timeout=60)
    engine.close()
    assert simulation.rows() == [[1]] * 5


def test_a_row_is_as_much_work_as_the_weights_that_it_passes(tmp_path):
    model = save_tiny_model(tmp_path, "mixtral")
    weights = {name: each.numel() for name, each in model.model.layers.named_parameters() if each.dim() > 1}
    passed = sum(count * 3 // 8 if "experts" in name else count for name, count in weights.items())
    assert Work.of(make_plan(make_options(tmp_path)).model, 512).row == passed


def test_the_choices_of_a_completion_are_one_group():
    first, second, single = (Completion(n=n, prompt_ids=[1], sampling=Sampling(max_tokens=1)) for n in (2, 2, 1))
    groups = [Choice(each, index, None).request().group for each in (first, second, single) for index in range(each.n)]
    assert groups[0] == groups[1] != groups[2] == groups[3] != groups[4]
