"""Models and adapters in an object store: obstore against MinIO."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import traceback
import uuid
from types import SimpleNamespace

import obstore
import pytest
import torch
import typer
from huggingface_hub import constants, scan_cache_dir
from obstore.exceptions import GenericError
from typer.testing import CliRunner

from quantserve import Engine
from quantserve.checkpoint import fetch_checkpoint, open_adapter, open_checkpoint, open_files, side_files
from quantserve.checkpoint.source import parse_source
from quantserve.checkpoint.sources import store
from quantserve.checkpoint.sources.store_errors import explained
from quantserve.cli.inspect import inspect
from quantserve.errors import CheckpointError
from tests.support.checkpoints import save
from tests.support.fixtures import QUICK, TINY
from tests.support.hub import REPO, Hub, private_tls
from tests.support.stores import BUCKET, PUBLIC_BUCKET, REGION, Minio, free_port, upload, use
from tests.support.threaded_ranks import plan_for

FIXTURES = TINY.parent
LORA = "base_model.model.model.layers.0.mlp.up_proj.lora_A.weight"
SHARD = "model-00002-of-00002.safetensors"


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    with Minio(tmp_path_factory.mktemp("minio")) as minio:
        yield minio


class Folder:
    """A folder of one test's own in the bucket, and the ranges that are read from the store."""

    def __init__(self, minio, scratch):
        self.bucket, self.scratch = minio.bucket(), scratch
        self.prefix = uuid.uuid4().hex
        self.url = f"s3://{BUCKET}/{self.prefix}"
        self.reads = []

    def publish(self, folder):
        upload(self.bucket, folder, self.prefix)
        return self.url

    def publish_model(self, value):
        return self.publish(write_model(self.scratch / "model", value))

    def put(self, name, data):
        self.bucket.put(f"{self.prefix}/{name}", data)

    @property
    def bytes_read(self):
        return sum(stop - start for _, start, stop in self.reads)


def write_model(folder, value):
    save(folder, {"value": 1}, {name: torch.full((512, 512), value) for name in ("a", "b")}, shards=2)
    for name in ("tokenizer.json", "chat_template.jinja", "pytorch_model.bin"):
        (folder / name).write_text(name)
    return folder


def write_adapter(folder, config, tensors):
    save(folder, config, tensors)
    for name in ("config.json", "model.safetensors"):
        (folder / name).rename(folder / f"adapter_{name}")


@pytest.fixture
def folder(minio, tmp_path, monkeypatch):
    use(monkeypatch, minio.variables)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    folder = Folder(minio, tmp_path)
    get = obstore.get

    def counted(client, name, options):
        folder.reads.append((name, *options["range"]))
        return get(client, name, options=options)

    monkeypatch.setattr(obstore, "get", counted)
    return folder


def fetched(model, revision=None):
    checkpoint = open_checkpoint(model, revision)
    checkpoint.warnings += fetch_checkpoint(checkpoint)
    return checkpoint


def failure(action, *arguments):
    with pytest.raises(CheckpointError) as caught:
        action(*arguments)
    [problem] = caught.value.problems
    return problem


def fail_with(monkeypatch, text):
    def fail(*args, **kwargs):
        raise GenericError(text)

    monkeypatch.setattr(obstore, "list", fail)


def cut_off(monkeypatch):
    fail_with(monkeypatch, "Generic S3 error: Error performing list request: Connection refused")


@pytest.mark.parametrize(
    ("fixture", "ending"),
    [
        ("tiny/gptq-4bit", "/"),
        ("meta/qlora", ""),
        ("gguf/llama-q4_k_m", "/model.gguf"),
        ("gguf/qwen3moe-q4_k_m-split", ":model-00001-of-00002.gguf"),
    ],
)
def test_each_container_is_planned_from_ranges_and_then_fetched(folder, fixture, ending):
    url = folder.publish(FIXTURES / fixture)
    remote, local = plan_for(url + ending), plan_for(f"{FIXTURES / fixture}{ending}")
    assert (remote.problems, remote.checkpoint.tensors) == ([], local.checkpoint.tensors)
    assert not (folder.scratch / "cache").exists()
    fetch_checkpoint(remote.checkpoint)
    for name in {info.file for info in local.checkpoint.tensors.values()}:
        assert (remote.checkpoint.files.folder / name).read_bytes() == (FIXTURES / fixture / name).read_bytes()


def test_a_base_and_its_adapter_answer_as_they_do_from_folders(folder):
    base, adapter = TINY / "ct-w4a16", folder.scratch / "adapter"
    rows, columns = plan_for(base).weights["model.layers.0.mlp.up_proj"].shape
    torch.manual_seed(0)
    tensors = {LORA: torch.randn(4, columns) / 8, LORA.replace("lora_A", "lora_B"): torch.randn(rows, 4) / 8}
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": ["layers.0.mlp.up_proj"]}
    write_adapter(adapter, config, tensors)
    upload(folder.bucket, adapter, f"{folder.prefix}-tuned")
    scores = []
    for model, tuned in ((folder.publish(base), f"{folder.url}-tuned"), (base, adapter)):
        with Engine(model, lora_modules={"tuned": tuned}, **QUICK) as engine:
            scores.append([engine.score([1, 2, 3], adapter=name) for name in (None, "tuned")])
    assert all(map(torch.equal, *scores)) and not torch.equal(*scores[0])


def test_a_tokenizer_may_have_a_folder_of_its_own(folder):
    folder.put("tokenizer.json", b"{}")
    assert (side_files(folder.url) / "tokenizer.json").read_bytes() == b"{}"


def test_inspect_reports_the_pin_and_downloads_no_weights(folder, monkeypatch):
    url = folder.publish(TINY / "base")
    monkeypatch.setenv("QUANTSERVE_TERMINATION_LOG", str(folder.scratch / "summary"))
    app = typer.Typer()
    app.command()(inspect)
    assert CliRunner().invoke(app, [url]).exit_code == 0
    assert folder.bytes_read < 100_000
    commits = json.loads((folder.scratch / "summary").read_text())["commits"]
    assert commits["model"] == commits["tokenizer"] == fetched(url, commits["model"]).commit


def test_only_what_is_needed_is_downloaded_and_only_once(folder):
    url = folder.publish_model(1.0)
    assert fetched(url).read("b").eq(1).all()
    assert "pytorch_model.bin" not in {name for name, *_ in folder.reads}
    folder.reads.clear()
    folder.put("chat_template.jinja", b"corrected")
    assert fetched(url).read("b").eq(1).all()
    assert (side_files(url) / "chat_template.jinja").read_text() == "corrected"
    assert folder.bytes_read < 150_000  # headers, and no weights again


def test_the_pin_covers_the_models_files_and_no_others(folder):
    url = folder.publish_model(1.0)
    pins = [open_checkpoint(url).commit]
    for name in ("README.md", "logs/events.txt", "checkpoint-10/config.json", "pytorch_model.bin"):
        folder.put(name, b"anything")
    assert open_checkpoint(url, pins[0]).commit == pins[0]
    for change in (
        lambda: folder.put("tokenizer.json", b"TOKENIZER.JSON"),
        lambda: folder.put("generation_config.json", b"{}"),
        lambda: folder.publish_model(2.0),
        lambda: folder.bucket.delete(f"{folder.prefix}/{SHARD}"),
    ):
        change()
        assert failure(open_checkpoint, url, pins[-1]).code == "store_changed"
        assert failure(side_files, url, pins[-1]).code == "store_changed"
        pins.append(open_checkpoint(url).commit)


def test_a_pin_is_the_same_in_every_release(folder):
    folder.put("config.json", b"{}")
    assert open_files(folder.url).commit == "3dea74624e5c758225d070681dcb1079c32bc8b8"  # revisions hold such pins


@pytest.mark.parametrize("honours_if_match", [True, False])
def test_an_object_that_is_replaced_during_its_download_is_never_mixed_in(folder, monkeypatch, honours_if_match):
    checkpoint = open_checkpoint(folder.publish_model(1.0))
    monkeypatch.setattr(store, "RANGE_BYTES", 1 << 18)
    monkeypatch.setattr(store, "BATCH_BYTES", 1 << 18)
    get = obstore.get

    def overwriting(client, name, options):
        if name == SHARD and options["range"][0]:
            folder.publish_model(2.0)
        return get(client, name, options=options if honours_if_match else {"range": options["range"]})

    with monkeypatch.context() as patch:
        patch.setattr(obstore, "get", overwriting)
        problem = failure(fetch_checkpoint, checkpoint)
    assert problem.code == "store_changed" and SHARD in problem.message
    assert not list(folder.scratch.glob(f"cache/*/snapshots/*/{SHARD}"))
    assert fetched(folder.url).read("b").eq(2).all()
    assert not list(folder.scratch.glob("cache/*/blobs/*.incomplete"))


def test_a_cached_pin_needs_no_store_whatever_became_of_it(folder, monkeypatch):
    pin = fetched(folder.publish_model(1.0)).commit
    assert fetched(folder.publish_model(2.0)).read("b").eq(2).all()
    cut_off(monkeypatch)
    checkpoint = fetched(folder.url, pin)
    assert checkpoint.read("b").eq(1).all() and checkpoint.warnings == []


def test_without_a_pin_the_cache_stands_in_for_an_outage_and_for_nothing_else(folder, monkeypatch):
    url = folder.publish_model(1.0)
    fetched(url)
    with monkeypatch.context() as patch:
        cut_off(patch)
        assert [warning.code for warning in fetched(url).warnings] == ["using_cache"]
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "revoked")
    assert failure(fetched, url).code == "store_access_denied"
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")  # another store
    assert "Connection refused" in failure(fetched, url).message


def test_a_download_resumes_from_its_last_synced_batch(folder, monkeypatch):
    checkpoint = open_checkpoint(folder.publish_model(1.0))
    batch = 1 << 18
    monkeypatch.setattr(store, "RANGE_BYTES", batch // 4)
    monkeypatch.setattr(store, "BATCH_BYTES", batch)
    get = obstore.get

    def failing(client, name, options):
        if (name, options["range"][0]) == (SHARD, 2 * batch + batch // 4):  # it leaves a hole
            raise GenericError("Connection reset")
        return get(client, name, options=options)

    with monkeypatch.context() as patch:
        patch.setattr(obstore, "get", failing)
        assert failure(fetch_checkpoint, checkpoint).code == "store_unreachable"
    folder.reads.clear()
    fetch_checkpoint(checkpoint)
    assert min(start for name, start, _ in folder.reads if name == SHARD) == 2 * batch
    assert (checkpoint.files.folder / SHARD).read_bytes() == (folder.scratch / "model" / SHARD).read_bytes()


FETCH = """
import os, sys, obstore
from quantserve.checkpoint import fetch_checkpoint, open_checkpoint

checkpoint = open_checkpoint(sys.argv[1], sys.argv[2])
get = obstore.get
obstore.get = lambda client, name, options: os.write(1, f"{name} ".encode()) and get(client, name, options=options)
fetch_checkpoint(checkpoint)
"""


def test_processes_that_share_a_cache_download_each_file_once(folder):
    url = folder.publish_model(1.0)
    pin = open_files(url).commit
    environment = {**os.environ, "HF_HUB_CACHE": constants.HF_HUB_CACHE, "PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = {"stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, "-c", FETCH, url, pin], env=environment, **pipes) for _ in range(3)]
    names = [name for process in processes for name in process.stdout.read().split()]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert names.count(SHARD) == 1
    assert fetched(url, pin).read("b").eq(1).all()


def test_the_hubs_own_tool_lists_what_is_cached(folder):
    pin = fetched(folder.publish_model(1.0)).commit
    found = scan_cache_dir(constants.HF_HUB_CACHE)
    [repo] = found.repos
    assert found.warnings == [] and repo.repo_id.startswith(f"s3/{BUCKET}-{folder.prefix}-")
    assert [revision.commit_hash for revision in repo.revisions] == [pin]


def test_a_full_or_unwritable_cache_is_told_from_an_outage(folder, monkeypatch):
    url = folder.publish_model(1.0)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1_500_000))
    assert failure(fetched, url).code == "disk_full"
    assert folder.bytes_read < 150_000
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder.scratch / "model/config.json"))
    assert failure(fetched, url).code == "cache_not_writable"


@pytest.mark.parametrize("kind", ["folder", "hub", "store"])
def test_an_adapters_folder_is_listed_read_and_fetched(folder, monkeypatch, kind):
    adapter = folder.scratch / "adapter"
    write_adapter(adapter, {"r": 4}, {LORA: torch.ones(4, 8)})
    with Hub() as hub:
        hub.publish(adapter)
        hub.stand_in(monkeypatch, folder.scratch)
        name = {"folder": str(adapter), "hub": REPO, "store": folder.publish(adapter)}[kind]
        assert open_files(name).files.names() == ["adapter_config.json", "adapter_model.safetensors"]
        assert failure(open_checkpoint, name).code == "is_adapter"
        opened = open_adapter(name)
        assert opened.config == {"r": 4} and opened.read(LORA).eq(1).all()
        assert not (folder.scratch / "cache").exists()
        received = pickle.loads(pickle.dumps(opened))
        fetch_checkpoint(received)
    cut_off(monkeypatch)
    assert received.read(LORA).eq(1).all()
    assert open_adapter(name, opened.commit).fingerprint == opened.fingerprint


def test_keys_as_people_make_them(folder, minio):
    folder.prefix += "/modèle v2+50%#1/2026-01-01T12:00:00"
    folder.publish_model(1.0)
    folder.put("added_tokens.json", b"")
    minio.put(f"{BUCKET}/{folder.prefix.partition('/')[0]}/")  # as a console makes a folder
    upload(folder.bucket, write_model(folder.scratch / "other", 2.0), f"{folder.prefix}-next")
    checkpoint = fetched(f"s3://{BUCKET}/{folder.prefix}//")
    assert checkpoint.read("b").eq(1).all() and checkpoint.files.size("added_tokens.json") == 0
    assert f"such as s3://{BUCKET}/{folder.prefix}" in failure(open_files, folder.url).message


@pytest.mark.parametrize(
    ("url", "prefix", "tag"),
    [
        ("gs://bucket", "", None),
        ("az://container/a/b:Q4_K_M", "a/b", "Q4_K_M"),
        ("s3://bucket/run:fp16/", "run:fp16", None),
        ("s3://bucket/12:00/model.gguf", "12:00", "model.gguf"),
    ],
)
def test_a_colon_begins_a_tag_only_before_a_quantization(url, prefix, tag):
    source = parse_source(url)
    assert (source.address.prefix, source.tag) == (prefix, tag)


def test_a_secret_that_ends_in_a_line_break_works(folder, minio, monkeypatch):
    use(monkeypatch, {name: f"{value}\r\n" for name, value in minio.variables.items()})
    assert fetched(folder.publish_model(1.0)).read("b").eq(1).all()


def test_an_image_without_certificates_works_and_a_private_ca_can_be_named(folder, monkeypatch):
    (empty := folder.scratch / "no-certificates").mkdir()
    monkeypatch.setenv("SSL_CERT_DIR", str(empty))
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    assert open_checkpoint(folder.publish_model(1.0)).problems == []
    tls, certificate = private_tls(folder.scratch)
    with Hub(tls) as server:
        server.outage = 503
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        assert "point SSL_CERT_FILE" in failure(open_checkpoint, folder.url).message
        monkeypatch.setenv("SSL_CERT_FILE", str(folder.scratch / "absent.pem"))
        assert "SSL_CERT_FILE names no file" in failure(open_checkpoint, folder.url).message
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert "cannot be reached (503)" in failure(open_checkpoint, folder.url).message


def test_a_checkpoint_travels_without_credentials(folder, minio):
    sent = pickle.dumps(open_checkpoint(folder.publish_model(1.0)))
    assert minio.secret.encode() not in sent and minio.key_id.encode() not in sent
    assert pickle.loads(sent).read("b").eq(1).all()


def test_googles_client_lists_pins_and_reads(folder, minio, monkeypatch):
    use(monkeypatch, minio.google_variables)
    folder.bucket = minio.bucket(PUBLIC_BUCKET)
    folder.publish_model(1.0)
    url = f"gs://{PUBLIC_BUCKET}/{folder.prefix}"
    old = open_checkpoint(url)
    folder.publish_model(2.0)
    assert failure(old.read, "b").code == "store_changed"
    assert fetched(url).read("b").eq(2).all()


@pytest.mark.parametrize(
    ("url", "variables", "code", "words"),
    [
        ("s3://nothing/model", {}, "model_not_found", "has no bucket nothing"),
        ("{url}x", {}, "model_not_found", "no folder of that name"),
        ("{url}/config.json", {}, "model_not_found", "Name the one that holds config.json"),
        ("{url}/absent.gguf", {}, "model_not_found", "no such object"),
        ("s3://me:hunter2@models/a", {}, "model_not_found", "s3://BUCKET/PATH"),
        ("az://models/a?sig=hunter2", {}, "model_not_found", "az://CONTAINER/PATH"),
        ("{url}/../other", {}, "model_not_found", "s3://BUCKET/PATH"),
        ("{url}", {"AWS_REGION": "us-west-2"}, "store_misconfigured", f"Set AWS_REGION to {REGION}"),
        ("{url}", {"AWS_SECRET_ACCESS_KEY": "hunter2"}, "store_access_denied", "wrong or have expired"),
        ("{url}", {"AWS_ACCESS_KEY_ID": "hunter2"}, "store_access_denied", "InvalidAccessKeyId"),
        ("{url}", {"AWS_SESSION_TOKEN": "hunter2"}, "store_access_denied", "AWS_SESSION_TOKEN"),
        ("{url}", {"AWS_SESSION_TOKEN": "hunter2\nhunter2"}, "store_misconfigured", "AWS_SESSION_TOKEN"),
        ("{url}", {"AWS_SKIP_SIGNATURE": "true"}, "store_credentials_missing", "is not public"),
        ("{url}", {"AWS_ENDPOINT_URL": "127.0.0.1:1"}, "store_misconfigured", "AWS_ENDPOINT_URL as https://"),
        ("{url}", {"AWS_ENDPOINT_URL": "http://me:hunter2@127.0.0.1:1"}, "store_misconfigured", "with no user"),
        (
            "gs://models/a",
            {
                "GOOGLE_SERVICE_ACCOUNT_KEY": '"hunter2"',
                "GOOGLE_BASE_URL": "{endpoint}",
                "GOOGLE_SKIP_SIGNATURE": "true",
            },
            "store_misconfigured",
            "GOOGLE_SERVICE_ACCOUNT_KEY",
        ),
        (
            "az://models/a",
            {"AZURE_STORAGE_SAS_TOKEN": "sig=hunter2", "AZURE_STORAGE_ENDPOINT": "{endpoint}"},
            "store_misconfigured",
            "Set AZURE_STORAGE_ACCOUNT_NAME",
        ),
    ],
)
def test_failures_name_their_cause_and_no_credential(folder, minio, monkeypatch, capfd, url, variables, code, words):
    folder.put("config.json", b"{}")
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(endpoint=minio.url))
    url = url.format(url=folder.url)
    with pytest.raises(CheckpointError) as caught:
        open_checkpoint(url)
    assert caught.value.problems[0].code == code and words in str(caught.value)
    shown = "".join(traceback.format_exception(caught.value)) + "".join(capfd.readouterr())
    assert not [secret for secret in ("hunter2", minio.secret, minio.key_id) if secret in shown]


@pytest.mark.parametrize(
    ("url", "text", "words"),
    [
        ("s3://b/m", "Generic S3 error: Error performing PUT http://host/latest/api/token in 9s", "AWS_ACCESS_KEY_ID"),
        ("gs://b/m", "Generic GCS error: Error performing token request: Error performing GET", "GOOGLE_APPLICATION"),
    ],
)
def test_a_machine_without_credentials_is_told_which_to_set(monkeypatch, url, text, words):
    """From obstore's words alone, since without credentials it would ask a metadata service."""
    use(monkeypatch, {})
    with (
        pytest.raises(CheckpointError, match=f"There are no credentials.*{words}"),
        explained(parse_source(url).address),
    ):
        raise GenericError(text)


def test_a_store_has_no_branches(folder):
    assert failure(open_checkpoint, folder.publish_model(1.0), "main").code == "revision_not_found"


def test_a_whole_data_lake_is_not_listed(folder, monkeypatch):
    monkeypatch.setattr(store, "MAX_OBJECTS", 3)
    assert "more than 3 objects" in failure(open_checkpoint, folder.publish_model(1.0)).message


def test_an_adapter_may_be_a_torch_zip_and_says_what_it_lacks(folder):
    folder.put("README.md", b"")
    assert "no adapter_config.json" in failure(open_adapter, folder.url).message
    folder.put("adapter_config.json", b"{}")
    assert "no adapter_model.safetensors" in failure(open_adapter, folder.url).message
    torch.save({LORA: torch.ones(4, 8)}, folder.scratch / "saved")
    folder.put("adapter_model.bin", folder.scratch / "saved")
    adapter = open_adapter(folder.url)
    fetch_checkpoint(adapter)
    assert adapter.read(LORA).eq(1).all()
