"""A canary's share of traffic, and what happens to the requests that it fails."""

from contextlib import asynccontextmanager
from dataclasses import replace

import openai
import pytest
from prometheus_client import CollectorRegistry
from pydantic import TypeAdapter

from quantserve.api.errors import ApiError
from quantserve.errors import InvalidRequest, NonFiniteLogits
from quantserve.gateway.canary import conversation_of, is_chosen
from quantserve.gateway.discovery import Canary, Endpoint
from quantserve.gateway.metrics import Metrics
from quantserve.gateway.revisions import Revisions
from quantserve_operator.decision.observed import CanaryCounts
from quantserve_proto import inference_pb2 as pb
from tests.support.counting import WHOLE, Counting, begin, count, replicas
from tests.support.gateway import chat_model, gateway_for, in_loop, until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

HALF = Canary(revision="new", percent=50, started_at="then")
ALL = replace(HALF, percent=100)
SHARED = "Be brief. " * 2000


def turns(*contents, roles=("system", "user", "assistant", "user")):
    return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]


def canary_replica(**more):
    return Counting(fingerprint="new", separator=",", **more)


@asynccontextmanager
async def rolling_out(stable, new, canary=ALL):
    async with replicas(stable, new) as (one, two):
        endpoints = replace(one, revision="old"), replace(two, revision="new")
        async with gateway_for(chat_model(*endpoints, canary=canary)) as front:
            front.endpoints = endpoints
            yield front


async def counts(front):
    """What the operator is told: requests and errors by revision. The metrics agree."""
    report = (await front.demand())["team/chat"]["canary"]
    assert report["started_at"] == "then"
    for revision, each in report["revisions"].items():
        assert each == {name: front.metric(f"revision_{name}_total", revision=revision) for name in each}
    return {revision: (each["requests"], each["errors"]) for revision, each in report["revisions"].items()}


async def share(front):
    """As the operator reads it."""
    told = (await front.demand())["team/chat"]["canary"]
    report = TypeAdapter(CanaryCounts).validate_python(told | {"started_at": None})
    return report.answered, report.missed


async def whole(front):
    return (await front.openai.completions.create(model="chat", prompt="x", max_tokens=6)).choices[0].text


@pytest.mark.parametrize(
    "request_of",
    [
        lambda i: pb.GenerateRequest(messages=turns(SHARED, f"Task {i}")),
        lambda i: pb.GenerateRequest(messages=turns(f"Text {i}", "Summarize that")),
        lambda i: pb.GenerateRequest(messages=turns("Hi!", SHARED, f"Task {i}", roles=("assistant", "user", "user"))),
        lambda i: pb.GenerateRequest(prompt=f"{SHARED}{i:04}"),
        lambda i: pb.GenerateRequest(token_ids=[1, 2, i]),
        lambda i: pb.EmbedRequest(inputs=[pb.EmbedInput(text=f"Text {i}")]),
        lambda i: pb.RerankRequest(query=f"Query {i}"),
    ],
)
def test_the_share_is_met_whatever_requests_have_in_common_and_only_grows(request_of):
    conversations = [conversation_of(request_of(i), b"key") for i in range(1000)]
    few, many = ({c for c in conversations if is_chosen(c, replace(HALF, percent=percent))} for percent in (10, 50))
    assert (len(few), len(many)) == (pytest.approx(100, abs=30), pytest.approx(500, abs=50))  # three sigmas
    assert few < many


@in_loop
async def test_every_turn_of_a_conversation_goes_to_one_revision_at_every_gateway():
    async def revisions(front, *later, **more):
        chat = front.openai.chat.completions
        asked = [turns("Be brief.", f"Task {i}", *later) for i in range(16)]
        replies = [await chat.create(model="chat", messages=each, max_tokens=1, **more) for each in asked]
        return [reply.system_fingerprint for reply in replies]

    async with (
        rolling_out(Counting(), canary_replica(), HALF) as front,
        gateway_for(chat_model(*front.endpoints, canary=HALF)) as other,
    ):
        first = await revisions(front)
        tools = [{"type": "function", "function": {"name": "added_later"}}]
        assert await revisions(other, "Done.", "Again", tools=tools) == first
        assert await counts(front) == {"old": (first.count("same"), 0), "new": (first.count("new"), 0)}
        for name in ("time_to_first_token", "request_duration"):
            assert front.metric(f"revision_{name}_seconds_count", revision="new") == first.count("new")


@pytest.mark.parametrize(
    ("failure", "counted"),
    [
        ({"refusal": InvalidRequest("It has no chat template.")}, {"new": (1, 1)}),
        ({"refusal": ApiError(429, "Full.", retry_after=1)}, {}),
        ({"refusal": ApiError(503, "Draining.", code="shutting_down")}, {}),
        ({"dies_after": 4}, {"new": (1, 1)}),
        ({"dies_after": 4, "death": NonFiniteLogits()}, {"new": (1, 1)}),
    ],
)
@in_loop
async def test_what_the_canary_fails_the_stable_revision_answers_anew(failure, counted):
    async with rolling_out(Counting(), canary_replica(vocabulary="other", **failure)) as front:
        assert await whole(front) == WHOLE
        assert await counts(front) == {"old": (1, 0)} | counted
        assert await share(front) == (int("dies_after" in failure), int("refusal" in failure))
        assert [front.metric("key_model_tokens_total", key="", type=kind) for kind in ("prompt", "completion")] == [
            1,
            6,
        ]


@in_loop
async def test_a_request_that_both_refuse_is_no_error_of_the_canarys():
    stable, new = Counting(), canary_replica(refusal=InvalidRequest("New says no."))
    async with rolling_out(stable, new) as front:
        await front.grpc.Tokenize(pb.TokenizeRequest(model="chat", prompt="a"))
        stable.refusal = InvalidRequest("Old says no.")
        with pytest.raises(openai.BadRequestError, match="Old says no"):
            await whole(front)
        assert await counts(front) == {"old": (2, 0), "new": (2, 1)}
        assert await share(front) == (0, 1)


@in_loop
async def test_a_canary_that_the_gateway_cannot_reach_misses_its_share():
    async with rolling_out(Counting(), canary_replica()) as front:
        await front.list(front.endpoints[0], canary=ALL)
        assert await whole(front) == WHOLE
        assert (await counts(front), await share(front)) == ({"old": (1, 0)}, (0, 1))


@in_loop
async def test_a_refusal_is_not_held_for_a_stable_revision_that_has_no_room():
    async with rolling_out(Counting(), canary_replica(refusal=InvalidRequest("New says no."))) as front:
        await front.list(front.endpoints[1], canary=ALL)
        with pytest.raises(openai.BadRequestError, match="New says no"):
            await whole(front)


@pytest.mark.parametrize(
    ("failure", "text"),
    [
        ({"dies_after": 0, "vocabulary": "other"}, WHOLE),
        ({"dies_after": 2}, "0,1,2 3 4 5 "),
        ({"dies_after": 2, "death": NonFiniteLogits()}, "0,1,2 3 4 5 "),
    ],
)
@in_loop
async def test_the_stable_revision_finishes_the_canarys_stream(failure, text):
    async with rolling_out(Counting(), canary_replica(**failure)) as front:
        assert await count(front) == [text]
        assert await counts(front) == {"old": (1, 0), "new": (1, 1)}


@pytest.mark.parametrize("vocabulary", ["digits", "other"])
@in_loop
async def test_a_stream_outlives_the_rollback_unless_its_tokens_mean_something_else(vocabulary):
    new = canary_replica(dies_after=2, pauses_after=2, vocabulary=vocabulary)
    async with rolling_out(Counting(), new) as front:
        answer = await begin(front, new)
        await front.list(front.endpoints[0])
        new.go_on.set()
        if vocabulary == "digits":
            assert await answer == ["0,1,2 3 4 5 "]
        else:
            with pytest.raises(openai.APIError, match="has changed"):
                await answer


@in_loop
async def test_the_stable_revisions_stream_waits_for_its_restart_while_the_canary_takes_new_requests():
    stable, new = Counting(dies_after=2, pauses_after=2), canary_replica()
    nobody = replace(HALF, percent=0)
    async with rolling_out(stable, new, nobody) as front:
        answer = await begin(front, stable)
        await front.list(front.endpoints[1], canary=nobody)
        stable.go_on.set()
        await until(lambda: front.metric("requests_held"))
        assert await whole(front) == WHOLE.replace(" ", ",")
        stable.dies_after = None
        await front.list(*front.endpoints, canary=nobody)
        assert await answer == [WHOLE]
        assert await counts(front) == {"old": (2, 1), "new": (1, 0)}


def test_counts_begin_with_each_canary_and_series_outlast_their_replicas():
    registry = CollectorRegistry()
    revisions = Revisions("chat@team", Metrics(registry))

    def errors(revision):
        labels = {"model": "chat@team", "revision": revision}
        return registry.get_sample_value("quantserve_gateway_revision_errors_total", labels)

    revisions.update(chat_model(Endpoint("a", "", revision="new"), canary=HALF))
    revisions.count("new", is_error=True)
    revisions.count_share(is_answered=False)
    revisions.update(chat_model(canary=ALL))
    assert (revisions.report()["canary"]["revisions"], errors("new")) == ({"new": {"requests": 1, "errors": 1}}, 1)
    revisions.update(chat_model(canary=replace(ALL, started_at="now")))
    assert revisions.report() == {"canary": {"started_at": "now", "revisions": {}, "answered": 0, "missed": 0}}
    for revision in "1234":
        revisions.update(chat_model(Endpoint("a", "", revision=revision)))
    assert (revisions.report(), errors("new"), errors("1")) == ({}, None, 0)
