"""What each kind of cache keeps, frees and shares, and what the ranks are told."""

import pickle
import random
from itertools import pairwise

import numpy as np
import pytest

from quantserve.engine.cache.recurrent import checkpoint_positions
from quantserve.engine.messages import Image
from quantserve.models.describe.caches import FULL, RECURRENT, CacheKind
from tests.support.simulated_ranks import Simulation

TEXT = random.Random(0).choices(range(7), k=3000)
WINDOW = CacheKind(100)


def hits(simulation, prompts, **fields):
    found = []
    for prompt in prompts:
        client = simulation.send(prompt, 1, **fields)
        simulation.drain()
        assert simulation.is_right(client)
        found.append(client.cached_tokens)
    return found


def image(digest, start=20):
    return Image(start=start, length=16, grid=(4, 4), digest=digest, pixels=np.zeros((8, 8, 3), np.uint8))


def test_equal_prompts_share_blocks_from_their_first_step():
    simulation = Simulation()
    clients = [simulation.send([3] * 40, 2) for _ in range(2)]
    simulation.drain()
    assert simulation.rows()[0] == [40, 8]
    assert [client.cached_tokens for client in clients] == [0, 32]


def test_the_prefix_cache_tells_images_apart():
    simulation = Simulation()
    found = [hits(simulation, [[3] * 50], images=[image(digest)]) for digest in (b"cat", b"dog", b"cat")]
    assert found == [[0], [16], [48]]


@pytest.mark.parametrize("kind", [FULL, WINDOW, RECURRENT])
def test_no_kind_of_cache_is_shared_between_salts(kind):
    simulation = Simulation(cache={kind: 64})
    assert [hits(simulation, [TEXT[:50]], cache_salt=salt) for salt in (b"a", b"b", b"a")] == [[0], [0], [48]]


def test_a_window_holds_no_more_as_the_context_grows():
    simulation = Simulation(cache={WINDOW: 500}, longest=3000)
    client, held = simulation.send(TEXT[:1000], 300), []
    while not client.finished:
        simulation.turn()
        held.append(simulation.stats.used_blocks)
    assert simulation.is_right(client)
    assert max(held) <= 9


def test_a_window_hits_wherever_its_last_blocks_are_still_cached():
    simulation = Simulation(cache={WINDOW: 32, FULL: 200}, longest=3000)
    assert hits(simulation, [TEXT[:1500], TEXT[:1600], TEXT[:1400], TEXT[:500]]) == [0, 1488, 1392, 0]


def test_a_recurrent_model_hits_at_its_last_checkpoint():
    simulation = Simulation(cache={FULL: 400, RECURRENT: 16}, step_tokens=200, longest=3000)
    prompts = [TEXT[:1500], TEXT[:1500], TEXT[:1700], TEXT[:1400] + [0] * 50, TEXT[:200]]
    assert hits(simulation, prompts) == [0, 1488, 1488, 1280, 0]


def test_checkpoints_thin_out_along_a_prompt():
    positions = checkpoint_positions(0, 100_000, 100_000)
    assert positions[:9] == [256, 512, 768, 1024, 1280, 1536, 1792, 2048, 2560] and positions[-1] == 99_984
    assert len(positions) <= 32
    assert all(earlier >= 0.8 * later for earlier, later in pairwise(positions[3:]))
    in_chunks = [at for start in range(0, 100_000, 700) for at in checkpoint_positions(start, start + 700, 100_000)]
    assert in_chunks == positions


def test_a_decode_step_does_not_grow_with_the_context():
    sizes = []
    for length in (40, 2600):
        simulation = Simulation(cache={FULL: 200}, longest=3000)
        simulation.send(TEXT[:length], 4)
        simulation.drain()
        sizes.append(len(pickle.dumps(simulation.ranks.steps[-2])))
    assert sizes[1] <= sizes[0] + 8


def test_pixels_travel_once_through_chunks_choices_and_preemptions_and_are_dropped():
    simulation = Simulation(cache={FULL: 6}, step_tokens=8, prefix_caching=False)
    for _ in range(2):
        simulation.send([3] * 40, 50, images=[image(b"cat")])
    simulation.drain()
    assert simulation.stats.preemptions
    assert [list(step.pixels) for step in simulation.ranks.steps if step.pixels] == [[b"cat"]]
    assert not simulation.ranks.requests.pixels


def test_pixels_inside_a_prefix_hit_do_not_travel():
    simulation = Simulation()
    assert hits(simulation, [[3] * 50, [3] * 60], images=[image(b"cat")]) == [0, 48]
    assert sum(len(step.pixels) for step in simulation.ranks.steps) == 1
