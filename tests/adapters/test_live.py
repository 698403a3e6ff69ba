"""Adapters that are added, replaced and removed while a replica serves."""

import asyncio
import contextlib
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from huggingface_hub import constants
from prometheus_client import CollectorRegistry

from quantserve import Engine
from quantserve.api.backend import Caller
from quantserve.api.errors import ApiError
from quantserve.api.options import ChatOptions
from quantserve.errors import AdapterUnavailable
from quantserve.models.adapters.slots import AdapterSlots
from quantserve.replica.adapters import live
from quantserve.replica.adapters.wanted import Wanted, WantedFile
from quantserve.replica.backend.local import LocalBackend
from quantserve.runner.rank_adapters import RankAdapters
from quantserve_kernels.cpu.ops import NativeOps
from quantserve_proto import inference_pb2 as pb
from quantserve_proto.relay_pb2 import RelayRequest
from tests.support.adapters import BASE, peft_logprobs
from tests.support.checkpoints import editing_json, editing_tensors
from tests.support.fixtures import EXACT, layout
from tests.support.hub import REPO, Hub
from tests.support.pooling import save_encoder
from tests.support.scripted import eventually
from tests.support.stores import BUCKET, Minio, upload, use
from tests.support.tiny_models import random_tokens

PROMPT = random_tokens(40)
WEIGHTS = "adapter_model.safetensors"


class Served:
    def __init__(self, engine):
        self.engine, self.replica = engine, engine._replica
        self.live = live.LiveAdapters(self.replica, ["base"])

    def want(self, *entries, **sources):
        """Returns each one's status, once none is loading."""
        self.live.want([*entries, *(Wanted(name=name, source=str(source)) for name, source in sources.items())])
        eventually(lambda: all(each["state"] != "loading" for each in self.live.status()), 120)
        return {each["name"]: each for each in self.live.status()}

    def answer(self, name=None):
        (generation,) = self.engine.generate(PROMPT, adapter=name, temperature=0, max_tokens=12, ignore_eos=True)
        return generation.token_ids

    @property
    def rank(self):
        return self.replica.engine._core.ranks._rank._adapters


@contextlib.contextmanager
def serving(model=BASE, **options):
    with Engine(model, distributed_executor_backend="mp", max_num_seqs=4, **options) as engine:
        served = Served(engine)
        yield served
        served.live.stop()


@pytest.fixture(autouse=True)
def quick_ticks(monkeypatch):
    monkeypatch.setattr(live, "_TICK_SECONDS", 0.01)
    monkeypatch.setattr(live, "_FIRST_RETRY_SECONDS", 0.01)


@pytest.fixture(scope="module")
def answers(adapters):
    """Of a replica that had them all from its start."""
    with serving(lora_modules=adapters, verify=False) as served:
        return {name: served.answer(name) for name in (None, *adapters)}


@pytest.fixture
def own(adapters, tmp_path):
    return shutil.copytree(adapters["plain"], tmp_path / "own")


@contextlib.contextmanager
def asking(ask):
    """Again and again, until the block ends."""
    done = threading.Event()

    def repeat():
        ask()
        while not done.wait(0.02):
            ask()

    with ThreadPoolExecutor(1) as thread:
        asked = thread.submit(repeat)
        try:
            yield
        finally:
            done.set()
        asked.result()


def test_each_kind_joins_a_sharded_pipeline_that_had_none_and_matches_peft(adapters, base_model):
    with serving(**EXACT, **layout(2, 2), max_loras=4) as served:
        base = served.answer()

        def ask():
            assert served.answer() == base

        with asking(ask):
            served.want(patterns=adapters["patterns"])
            assert {each["state"] for each in served.want(**adapters).values()} == {"ready"}
        for name, folder in adapters.items():
            truth = peft_logprobs(base_model, folder, PROMPT)
            torch.testing.assert_close(served.engine.score(PROMPT, adapter=name), truth, atol=2e-3, rtol=0)


def test_recorded_steps_and_loaded_adapters_survive_each_move_of_the_pool(adapters, answers):
    options = {"enable_prefix_caching": False, "speculative_config": {"method": "ngram"}}
    with serving(lora_modules={"first": adapters["embeddings"]}, **options) as served:

        def ask():
            assert served.answer("first") == answers["embeddings"]

        with asking(ask):
            for names in ["dora"], ["dora", "patterns"], ["replaced", "plain", "dora"], ["plain"]:
                served.want(**{name: adapters[name] for name in names})
                assert [served.answer(name) for name in names] == [answers[name] for name in names]
        assert served.replica.engine.stats.adapter_loads == 4


def test_a_replacement_shares_no_prefix_and_the_last_to_go_takes_the_pool_along(adapters, answers):
    with serving(max_loras=1) as served:
        for kind in "plain", "dora", "plain":
            served.want(own=adapters[kind])
            assert served.answer("own") == answers[kind]
        assert served.replica.engine.stats.prefix_hits == 0
        served.want()
        eventually(lambda: served.rank._slots.count == 0)
        assert not served.rank._readers and not any(layer.low_rank for layer in served.rank._slots._layers)
        assert served.answer() == answers[None]


def test_a_request_ends_on_the_version_that_it_began_with(adapters, answers, monkeypatch):
    prepare, began, may_go_on = LocalBackend._prepare, threading.Event(), threading.Event()
    monkeypatch.setattr(LocalBackend, "_prepare", lambda *args: (began.set(), may_go_on.wait(), prepare(*args))[-1])
    request = pb.GenerateRequest(model="own", token_ids=PROMPT, temperature=0, max_tokens=12, ignore_eos=True)

    async def run(served):
        backend = LocalBackend(served.replica, ["base"], ChatOptions(), CollectorRegistry())

        async def relay(state=b""):
            relayed = RelayRequest(request=request, resume_state=state, allow_other_weights=True)
            events = [event async for event in backend.relay(relayed, Caller())]
            return events[0].start, [token for event in events for token in event.delta.token_ids]

        async def listed():
            return {model.name: (model.parent, model.fingerprint) for model in await backend.list_models(Caller())}

        served.want(own=adapters["plain"])
        before = await listed()
        slow = asyncio.create_task(relay())
        await asyncio.to_thread(began.wait)
        served.want(own=adapters["dora"])
        served.want(own=adapters["dora"], later=adapters["patterns"])  # by now an unused version would be gone
        may_go_on.set()
        old, tokens = await slow
        assert tokens == answers["plain"] and before["own"] == ("base", old.fingerprint)
        new, tokens = await relay()
        assert tokens == answers["dora"] and (await listed())["own"] == ("base", new.fingerprint)
        with pytest.raises(ApiError, match="another model"):
            await relay(old.resume_state)
        served.want()
        assert list(await listed()) == ["base"]
        with pytest.raises(ApiError) as refusal:
            await relay()
        assert refusal.value.status == 404

    with serving() as served:
        try:
            asyncio.run(run(served))
        finally:
            may_go_on.set()


def _diverged(own, _):
    with editing_tensors(own, WEIGHTS) as tensors:
        next(iter(tensors.values()))[0, 0] = torch.nan


def _not_lora(own, _):
    with editing_json(own, "adapter_config.json") as config:
        config["peft_type"] = "IA3"


def _raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize(
    ("spoil", "reason", "words"),
    [
        (_not_lora, "UnsupportedAdapter", "only LORA"),
        (_diverged, "DamagedAdapter", "holds NaN"),
        (lambda own, _: shutil.rmtree(own), "ModelNotFound", "no such folder"),
        (lambda _, patch: patch(AdapterSlots, "fill", lambda *_: None), "VerificationFailed", "Mean KL"),
        (lambda _, patch: patch(RankAdapters, "spare_bytes", lambda _: 1000), "DoesNotFit", "--enable-lora"),
        (lambda _, patch: patch(NativeOps, "new_adapter_pool", _raising(MemoryError)), "OutOfMemory", "memory limit"),
        (lambda _, patch: patch(RankAdapters, "_reference", _raising(KeyError)), "Failed", "report this"),
    ],
)
def test_one_that_is_refused_leaves_the_old_version_serving(adapters, answers, own, monkeypatch, spoil, reason, words):
    with serving(max_kl=0.02) as served:
        old = served.want(own=adapters["dora"])
        spoil(own, monkeypatch.setattr)
        for status in served.want(own=own, new=own).values():
            assert (status["state"], status["reason"]) == ("refused", reason) and words in status["message"]
        with pytest.raises(AdapterUnavailable, match=words):
            served.answer("new")
        assert [served.answer(name) for name in ("own", None)] == [answers["dora"], answers[None]]

        served.live.want([Wanted(name="own", source=str(adapters["dora"]))])
        assert served.live.status() == [old["own"]]  # with no new load
        monkeypatch.undo()
        served.want(own=adapters["plain"])
        assert served.answer("own") == answers["plain"]


def test_with_room_for_one_slot_adapters_take_turns(adapters, answers, monkeypatch):
    with serving() as served:
        served.want(plain=adapters["plain"])
        monkeypatch.setattr(RankAdapters, "spare_bytes", lambda _: 0)
        assert served.want(plain=adapters["plain"], dora=adapters["dora"])["dora"]["state"] == "ready"
        assert [served.answer(name) for name in ("plain", "dora")] == [answers["plain"], answers["dora"]]
        assert served.rank._slots.count == 1


def test_enable_lora_sets_the_slots_aside_at_the_start(adapters, answers, monkeypatch):
    monkeypatch.setattr(RankAdapters, "spare_bytes", lambda _: 0)
    with serving(enable_lora=True, max_loras=2) as served:
        pool = served.rank._slots._pool
        assert pool.nbytes == pytest.approx(served.replica.plan.adapter_bytes, rel=0.15)
        served.want(plain=adapters["plain"], dora=adapters["dora"])
        assert [served.answer(name) for name in ("plain", "dora")] == [answers["plain"], answers["dora"]]
        assert served.rank._slots._pool is pool


def test_a_name_is_taken_once(adapters, answers):
    with serving(lora_modules={"first": adapters["plain"]}) as served:
        statuses = served.want(base=adapters["dora"], first=adapters["dora"])
        assert [each["reason"] for each in statuses.values()] == ["NameTaken"] * 2
        served.want()
        assert served.answer("first") == answers["plain"]


def test_a_folder_is_pinned_by_all_of_its_contents(adapters, own):
    with serving(verify=False) as served:
        version = served.want(own=adapters["plain"])["own"]["version"]
        pinned = Wanted(name="own", source=str(adapters["plain"]), version=version)
        served.live.want([pinned])
        assert served.live.status()[0]["state"] == "ready"
        assert served.want(Wanted(name="copy", source=str(own), version=version))["copy"]["state"] == "ready"
        with editing_tensors(own, WEIGHTS) as tensors:
            next(iter(tensors.values()))[0, 0] += 1
        assert served.want(Wanted(name="new", source=str(own), version=version))["new"]["reason"] == "AdapterChanged"
        unpinned = served.want(new=own)["new"]
        assert unpinned["state"] == "ready" and unpinned["version"] != version


@pytest.mark.parametrize(("error", "words"), [(MemoryError, "Out of memory"), (KeyError, "report this")])
def test_a_failure_to_read_one_again_fails_only_its_own_requests(adapters, answers, monkeypatch, error, words):
    with serving(verify=False) as served:
        served.want(own=adapters["plain"])
        with monkeypatch.context() as patch, pytest.raises(AdapterUnavailable, match=words):
            patch.setattr(AdapterSlots, "read", _raising(error))
            served.answer("own")
        assert [served.answer(name) for name in ("own", None)] == [answers["plain"], answers[None]]


def test_an_outage_is_waited_out_and_a_pinned_commit_outlasts_its_branch(adapters, answers, monkeypatch, tmp_path):
    with Hub() as hub, serving() as served:
        hub.stand_in(monkeypatch, tmp_path)
        commit = hub.publish(adapters["plain"])
        head = hub.publish(adapters["dora"])
        entries = [Wanted(name="pinned", source=REPO, version=commit), Wanted(name="newest", source=REPO)]
        hub.outage = 503
        served.live.want([*entries, Wanted(name="near", source=str(adapters["patterns"]))])
        expected = [("loading", "HubUnreachable"), ("loading", "HubUnreachable"), ("ready", None)]
        eventually(lambda: [(each["state"], each["reason"]) for each in served.live.status()] == expected)
        with pytest.raises(AdapterUnavailable, match="still loading"):
            served.answer("pinned")
        hub.outage = None
        assert [each["version"] for each in served.want(*entries).values()] == [commit, head]
        assert [served.answer(name) for name in ("pinned", "newest")] == [answers["plain"], answers["dora"]]


def test_a_store_is_pinned_by_its_digest(adapters, answers, monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    url = f"s3://{BUCKET}/own"
    with Minio(tmp_path) as minio, serving() as served:
        use(monkeypatch, minio.variables)
        upload(minio.bucket(), adapters["plain"], "own")
        pinned = Wanted(name="pinned", source=url, version=served.want(own=url)["own"]["version"])
        upload(minio.bucket(), adapters["dora"], "own")
        served.want(pinned, newest=url)
        assert [served.answer(name) for name in ("pinned", "newest")] == [answers["plain"], answers["dora"]]


def test_logits_that_overflow_are_refused_and_raise_no_alert(own):
    with editing_tensors(own, WEIGHTS) as tensors:
        for tensor in tensors.values():
            tensor *= 1e15
    with serving(**EXACT) as served:
        before = served.answer()
        assert "NaN or infinity" in served.want(own=own)["own"]["message"]
        assert served.replica.engine.stats.nonfinite_logits == 0 and served.answer() == before


def test_an_embedder_takes_none(adapters, tmp_path):
    save_encoder(tmp_path)
    with serving(tmp_path, verify=False) as served:
        assert served.want(own=adapters["plain"])["own"]["reason"] == "UnsupportedAdapter"


def test_the_file_as_people_save_it(tmp_path):
    path = tmp_path / "adapters.json"
    file = WantedFile(path)
    assert file.read_if_changed() == []
    text = json.dumps({"adapters": [{"name": "é", "source": "a/b", "revision": None, "newer": 1}]}, indent=1)
    for encoding in "utf-8", "utf-8-sig", "utf-16":
        path.write_text(text, encoding=encoding, newline="\r\n")
        assert file.read_if_changed() == [Wanted(name="é", source="a/b")]
        assert file.read_if_changed() is None


@pytest.mark.parametrize(
    "text",
    [
        '{"adapters": [{"name": "a", "sou',
        '{"adaptors": []}',
        '{"adapters": [{"name": "a"}]}',
        '{"adapters": [{"name": "a\\n", "source": "b"}]}',
        '{"adapters": [{"name": "a", "source": "b", "id": 1}]}',
        '{"adapters": [{"name": "a", "source": "b"}, {"name": "a", "source": "c"}]}',
    ],
)
def test_a_bad_file_changes_nothing_and_is_logged_once(tmp_path, caplog, text):
    (tmp_path / "adapters.json").write_text(text)
    file = WantedFile(tmp_path / "adapters.json")
    assert [file.read_if_changed(), file.read_if_changed()] == [None, None]
    assert caplog.text.count("The adapters stay as they are") == 1
