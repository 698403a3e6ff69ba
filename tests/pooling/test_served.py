"""/v1/embeddings, /v1/rerank and their gRPC methods, from real clients, on replicas and through a gateway."""

import base64
import contextlib
import re
from types import SimpleNamespace

import grpc
import httpx
import openai
import pytest
import tiktoken
import torch
from langchain_openai import OpenAIEmbeddings
from sentence_transformers import SentenceTransformer

from quantserve import Engine
from quantserve.api.features import needed_features, own_features
from quantserve.api.http.app import BODIES
from quantserve.api.options import ChatOptions, ServerOptions
from quantserve.api.packed import LARGE_BYTES
from quantserve.api.server import Server
from quantserve.api.thread import ServerThread
from quantserve.errors import InvalidRequest
from quantserve.gateway.discovery import Endpoint, Listing
from quantserve.replica.backend import pooling
from quantserve.replica.backend.local import LocalBackend
from quantserve_proto import inference_pb2 as pb
from quantserve_proto.inference_pb2_grpc import InferenceStub
from tests.support.gateway import gateway_thread
from tests.support.pooling import TEXTS, add_modules, save_cross_encoder, save_decoder, save_encoder

LONG = "the " * 60
BYTES = {bytes([byte]): 255 - byte for byte in range(256)}  # a client's own vocabulary


@contextlib.contextmanager
def served(folder, **options):
    server = Server(ServerOptions(port=0, grpc_port=0))
    with Engine(folder, verify=False, dtype="float32", **options) as engine, ServerThread(server) as thread:
        thread.serve(LocalBackend(engine._replica, ["tiny"], ChatOptions(), server.registry))
        url, target = f"http://127.0.0.1:{server.http_port}", f"127.0.0.1:{server.grpc_port}"
        with httpx.Client(base_url=url, timeout=60) as http, grpc.insecure_channel(target) as channel:
            stub = InferenceStub(channel)
            yield SimpleNamespace(engine=engine, server=server, url=url, target=target, http=http, grpc=stub)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return add_modules(save_encoder(tmp_path_factory.mktemp("embedder")), "Pooling", "Normalize")


@pytest.fixture(scope="module")
def embedder(folder):
    with served(folder) as server:
        yield server


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    with served(save_cross_encoder(tmp_path_factory.mktemp("reranker"))) as server:
        yield server


def assert_same(found, truth):
    torch.testing.assert_close(torch.tensor(found), torch.as_tensor(truth), atol=1e-5, rtol=0)


def note_requests(server, monkeypatch):
    engine, requests = server.engine._replica.engine, []
    submit = engine.submit
    monkeypatch.setattr(engine, "submit", lambda request, outbox: (requests.append(request), submit(request, outbox)))
    return requests


def embedded(url, **fields):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="key") as client:
        return client.embeddings.create(model="tiny", **fields)


def vectors(reply):
    return [each.embedding for each in reply.data]


def langchain(url, **settings):
    return OpenAIEmbeddings(model="tiny", base_url=f"{url}/v1", api_key="key", max_retries=0, **settings)


def test_openais_sdk_in_floats_base64_and_token_ids(embedder):
    truth = embedder.engine.embed(TEXTS)
    ids = [embedder.http.post("/tokenize", json={"prompt": text}).json()["tokens"] for text in TEXTS]
    for fields in ({"input": TEXTS}, {"input": TEXTS, "encoding_format": "float"}, {"input": ids}):
        reply = embedded(embedder.url, **fields)
        assert_same(vectors(reply), truth)
        assert (reply.model, reply.usage.total_tokens) == ("tiny", sum(map(len, ids)))
    for one in (TEXTS[1], ids[1]):
        short = torch.nn.functional.normalize(truth[1:2, :5])
        assert_same(vectors(embedded(embedder.url, input=one, dimensions=5)), short)


def test_the_largest_batch_keeps_its_order(embedder):
    reply = embedded(embedder.url, input=TEXTS[:2] * 1024)
    assert [each.index for each in reply.data] == list(range(2048))
    assert_same(vectors(reply), embedder.engine.embed(TEXTS[:2]).repeat(1024, 1))


def test_langchain_sends_text_or_its_own_token_ids(embedder, folder, tmp_path, monkeypatch):
    encoding = tiktoken.Encoding("bytes", pat_str=".", mergeable_ranks=BYTES, special_tokens={})
    monkeypatch.setattr(tiktoken, "get_encoding", lambda name: encoding)  # it would download OpenAI's
    truth = embedder.engine.embed(TEXTS)
    assert_same(langchain(embedder.url, check_embedding_ctx_length=False).embed_documents(TEXTS), truth)
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        langchain(embedder.url).embed_documents(TEXTS)

    ranks = tmp_path / "bytes.tiktoken"
    ranks.write_bytes(b"".join(b"%b %d\n" % (base64.b64encode(token), rank) for token, rank in BYTES.items()))
    with served(folder, input_tokenizer=ranks) as server:
        assert_same(langchain(server.url).embed_documents(TEXTS), truth)
        empty = SentenceTransformer(str(folder)).encode([""])  # which LangChain sends apart, as text
        assert_same(langchain(server.url).embed_documents([""]), empty)
        own = server.http.post("/tokenize", json={"prompt": TEXTS[1]}).json()["tokens"]
        assert_same(vectors(embedded(server.url, input=own)), truth[1:2])


def test_token_ids_that_may_be_another_tokenizers_are_refused(embedder, tmp_path):
    """The first has the model's special tokens by chance, and the second model has none."""
    spelled_out = [embedder.engine._replica.tokenizer.token_id(piece) for piece in ("i", "##s")]
    with pytest.raises(openai.BadRequestError, match="or another tokenizer's"):
        embedded(embedder.url, input=[0, *spelled_out, 2])
    with served(save_decoder(tmp_path), runner="pooling") as server:
        ids = server.http.post("/tokenize", json={"prompt": "Paris"}).json()["tokens"]
        with pytest.raises(openai.BadRequestError, match="name the model as --input-tokenizer"):
            embedded(server.url, input=ids)
        truth = server.engine.embed([ids])
    with served(tmp_path, runner="pooling", input_tokenizer=tmp_path) as server:
        assert_same(vectors(embedded(server.url, input=ids)), truth)


def test_a_long_text_is_cut_only_if_the_caller_asks(embedder):
    with pytest.raises(openai.BadRequestError, match=r"input\[1\] has 62 tokens.* is 48") as refusal:
        embedded(embedder.url, input=["a", LONG])
    assert refusal.value.code == "context_length_exceeded"
    for side, kept in (("right", "a b"), ("left", "c d")):
        reply = embedded(
            embedder.url, input="a b c d", extra_body={"truncate_prompt_tokens": 4, "truncation_side": side}
        )
        assert_same(vectors(reply), embedder.engine.embed(kept))


@pytest.mark.parametrize("route", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_rerank_in_vllms_shape_and_with_coheres_fields(reranker, route):
    scores = reranker.engine.rerank("the capital", TEXTS)
    order = sorted(range(len(TEXTS)), key=lambda index: -scores[index])
    reply = reranker.http.post(route, json={"query": "the capital", "documents": TEXTS}).json()
    assert reply["results"] == [
        {"index": i, "relevance_score": pytest.approx(scores[i], abs=1e-5), "document": {"text": TEXTS[i]}}
        for i in order
    ]
    body = {"query": "a", "documents": [{"text": LONG}] * 2, "top_n": 1, "return_documents": False}
    [result] = reranker.http.post(route, json=body | {"max_tokens_per_doc": 2}).json()["results"]
    assert result.keys() == {"index", "relevance_score"}
    assert [result["relevance_score"]] == pytest.approx(reranker.engine.rerank("a", ["the the"]), abs=1e-5)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"input": []}, "input"),
        ({"input": ["a"] * 2049}, "input"),
        ({"input": [[0, 2], []]}, "input[1]"),
        ({"input": " " * (2**21 + 1)}, "input[0]"),
        ({"input": [0, 9999, 2]}, "input[0]"),
        ({"input": "a " * 300_000, "truncate_prompt_tokens": -1}, "input[0]"),
        ({"input": "a", "dimensions": 65}, "dimensions"),
        ({"input": "a", "prompt_name": "query"}, "prompt_name"),
        ({"input": "a", "truncate_prompt_tokens": 2}, "truncate_prompt_tokens"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ({"query": "", "documents": ["a"]}, "query"),
        ({"query": "a", "documents": ["a", LONG]}, "documents[1]"),
        ({"query": "a", "documents": ["a"], "instruction": "Find"}, "instruction"),
        ({"query": "a", "documents": ["a"], "rank_fields": ["title"]}, "rank_fields"),
    ],
)
def test_a_bad_request_is_told_its_field(embedder, reranker, body, param):
    server, route = (embedder, "/v1/embeddings") if "input" in body else (reranker, "/v1/rerank")
    reply = server.http.post(route, json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize("route", ["/v1/embeddings", "/v1/rerank"])
def test_no_field_is_dropped(embedder, reranker, monkeypatch, route):
    server = embedder if route == "/v1/embeddings" else reranker
    usual = {"input": "a b c d"} if server is embedder else {"query": "a b", "documents": ["c d e", "f"]}
    usual |= {"truncate_prompt_tokens": 5} if server is embedder else {}
    samples = {
        "model": "other",
        "input": "z",
        "query": "z",
        "documents": ["z"],
        "priority": 3,
        "instruction": "Find",
        "truncate_prompt_tokens": 6,
        "truncation_side": "left",
        "encoding_format": "base64",
        "dimensions": 3,
        "prompt_name": "query",
        "add_special_tokens": False,
        "return_documents": False,
        "top_n": 1,
        "max_tokens_per_doc": 1,
    }
    requests = note_requests(server, monkeypatch)

    def outcome(body):
        requests.clear()
        reply = re.sub(r"req_\w+|-?\d+\.\d+(e-?\d+)?", "", server.http.post(route, json=body).text)
        return reply, [(request.prompt, request.priority) for request in requests]

    assert outcome(usual) == outcome(usual)
    for name in BODIES[route].model_fields:
        assert outcome(usual | {name: samples[name]}) != outcome(usual), name


def test_a_gateway_keeps_both_from_a_replica_of_the_first_release():
    needed = [needed_features(request) for request in (pb.EmbedRequest(), pb.RerankRequest())]
    assert all(features and features <= set(own_features()) for features in needed)


def test_a_large_request_is_refused_or_answered_as_a_small_one(embedder, reranker):
    padded = "the" + " " * (LARGE_BYTES // 2)
    [truth] = vectors(embedded(embedder.url, input="the"))
    assert_same(vectors(embedded(embedder.url, input=[padded, padded])), [truth, truth])
    ranked = reranker.http.post("/v1/rerank", json={"query": "the", "documents": [padded, padded]}).json()
    assert [result["document"]["text"] for result in ranked["results"]] == [padded, padded]
    refusal = embedder.http.post("/v1/embeddings", json={"input": ["the", padded * 2]}).json()["error"]
    assert (refusal["param"], refusal["code"]) == ("input[1]", "context_length_exceeded")


def test_a_request_has_a_bound_on_its_tokens(reranker, monkeypatch):
    monkeypatch.setattr(pooling, "MOST_TOKENS", 100)
    assert reranker.http.post("/v1/rerank", json={"query": "the " * 40, "documents": ["a"] * 3}).status_code == 413


def test_a_model_that_is_asked_for_another_task_names_its_own(embedder, reranker, tmp_path):
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    with served(save_decoder(tmp_path)) as generator:
        for server, route, body, own in [
            (generator, "/v1/embeddings", {"input": "a"}, "/v1/completions"),
            (embedder, "/v1/chat/completions", chat, "/v1/embeddings"),
            (embedder, "/v1/completions", {"prompt": "a " * LARGE_BYTES}, "/v1/embeddings"),
            (reranker, "/v1/embeddings", {"input": "a"}, "/v1/rerank"),
        ]:
            error = server.http.post(route, json=body).json()["error"]
            assert error["code"] == "wrong_task" and own in error["message"]
        for ask in (generator.engine.embed, embedder.engine.generate, embedder.engine.score, reranker.engine.chat):
            with pytest.raises(InvalidRequest, match="cannot"):
                ask("a")


def test_both_pass_through_a_gateway_and_count_against_the_key(embedder, reranker, monkeypatch):
    requests = note_requests(embedder, monkeypatch)
    listings = [
        Listing(name, "team", names=(name,), endpoints=(Endpoint(server.target, server.target, "key"),))
        for name, server in (("tiny", embedder), ("ranks", reranker))
    ]
    with gateway_thread(*listings) as front, grpc.insecure_channel(front.target) as channel:
        stub = InferenceStub(channel)
        reply = embedded(front.url, input=TEXTS)
        assert all(request.tenant and request.cache_salt for request in requests)
        assert reply.model == "tiny"
        assert_same(vectors(reply), embedder.engine.embed(TEXTS))
        assert (
            front.metric("key_model_tokens_total", model="tiny@team", key="", type="prompt")
            == reply.usage.prompt_tokens
        )

        asked = pb.RerankRequest(query="a", documents=TEXTS, top_n=2)
        direct = reranker.grpc.Rerank(asked)
        asked.model = "ranks"
        assert [each.index for each in stub.Rerank(asked).results] == [each.index for each in direct.results]
        models = stub.ListModels(pb.ListModelsRequest()).models
        assert {model.name: model.task for model in models} == {"tiny": "embed", "ranks": "rerank"}
        with pytest.raises(grpc.RpcError, match="cannot embed"):
            stub.Embed(pb.EmbedRequest(model="ranks", inputs=[pb.EmbedInput(text="a")]))
