"""Each client's own tool loop, against a server and through a gateway."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.agent_loops import LOOPS, weather
from tests.support.gateway import gateway_thread, listing_of
from tests.support.scripted import scripted_server


def call(city):
    return f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


def respond(prompt):
    """Three turns. It gets on only if its own calls and their results come back in the prompt."""
    results = re.findall(r"\d+ degrees in \w+", prompt)
    if call("Oslo") not in prompt or not results:
        return f"<think>\nFirst Oslo.\n</think>\n\nLet me look.\n{call('Oslo')}"
    if call("Lima") not in prompt or len(results) < 3:
        return f"{call('Lima')}\n{call('東京')}"
    return f"<think>\nThat is all.\n</think>\n\n{'; '.join(results)}."


@pytest.fixture(scope="module")
def answers(text_folder, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys")
    (keys / "default").write_text("key")
    with (
        scripted_server(text_folder, api_key=("key",)) as server,
        gateway_thread(listing_of(server), api_keys_dir=str(keys)) as gateway,
    ):
        server.engine.respond = respond
        command = [sys.executable, "-m", "tests.support.agent_loops", server.url, gateway.url]
        printed = subprocess.run(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, check=True).stdout
    return json.loads(printed.splitlines()[-1])


@pytest.mark.parametrize("client", [loop.__name__ for loop in LOOPS])
def test_a_streamed_tool_loop_reaches_its_answer(answers, client):
    expected = "; ".join(map(weather, ["Oslo", "Lima", "東京"])) + "."
    assert answers[client] == [expected, expected]
