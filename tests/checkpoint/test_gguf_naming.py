"""The ways to name a GGUF model, on disk and on the hub."""

import json
import pickle
import shutil

import pytest
import typer
from huggingface_hub import constants, hf_hub_download
from typer.testing import CliRunner

from quantserve.checkpoint import fetch_checkpoint, open_checkpoint, read_gguf_keys
from quantserve.checkpoint.gguf import cursor
from quantserve.checkpoint.gguf.choice import choose_model
from quantserve.cli.inspect import inspect as inspect_command
from quantserve.errors import CheckpointError
from tests.support.fixtures import TINY
from tests.support.hub import REPO, Hub

GGUF = TINY.with_name("gguf")
LLAMA = GGUF / "llama-q4_k_m" / "model.gguf"
SPLIT = sorted((GGUF / "qwen3moe-q4_k_m-split").glob("*.gguf"))
PARTS = [f"Q8_0/Tiny-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
LISTING = [
    "BF16/Qwen3-4B-BF16-00001-of-00002.gguf",
    "BF16/Qwen3-4B-BF16-00002-of-00002.gguf",
    "IQ3_M/model.gguf",
    "Qwen3-4B-IQ4_XS-imatrix.gguf",
    "Qwen3-4B-MXFP4_MOE.gguf",
    "Qwen3-4B-Q2_K.gguf",
    "Qwen3-4B-Q2_K_L.gguf",
    "Qwen3-4B-Q4_K_M.gguf",
    "Qwen3-4B-UD-Q4_K_M.gguf",
    "Qwen3-4B-UD-Q5_K_XL.gguf",
    "Qwen3-4B.Q6_K.gguf",
    "Qwen3-4B.i1-Q6_K.gguf",
    "README.md",
    "imatrix_unsloth.gguf",
    "mmproj-Qwen3-4B-Q8_0.gguf",
    "mmproj-F16.gguf",
    "mtp-Qwen3-4B-Q8_0.gguf",
    "qwen3_4b_q8_0.gguf",
    "._qwen3_4b_q8_0.gguf",
    "../outside-Q8_0.gguf",
]


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [
        ("Q4_K_M", ["Qwen3-4B-Q4_K_M.gguf"]),
        ("q4_k_m", ["Qwen3-4B-Q4_K_M.gguf"]),
        ("UD-Q4_K_M", ["Qwen3-4B-UD-Q4_K_M.gguf"]),
        ("Q2_K", ["Qwen3-4B-Q2_K.gguf"]),
        ("Q8_0", ["qwen3_4b_q8_0.gguf"]),
        ("IQ4_XS", ["Qwen3-4B-IQ4_XS-imatrix.gguf"]),
        ("IQ3_M", ["IQ3_M/model.gguf"]),
        ("mxfp4_moe", ["Qwen3-4B-MXFP4_MOE.gguf"]),
        ("i1-Q6_K", ["Qwen3-4B.i1-Q6_K.gguf"]),
        ("Qwen3-4B.Q6_K.gguf", ["Qwen3-4B.Q6_K.gguf"]),
        ("qwen3-4b.q6_k", ["Qwen3-4B.Q6_K.gguf"]),
        ("BF16", LISTING[:2]),
        (LISTING[1], LISTING[:2]),
        ("Qwen3-4B-BF16-00002-of-00002.gguf", LISTING[:2]),
    ],
)
def test_a_tag_names_one_model(tag, chosen):
    assert choose_model(LISTING, tag, REPO) == chosen


@pytest.mark.parametrize("tag", ["Q4_K", "K_M", "Q5_K_XL", "Q4_XS", "F16", "Q3_M", "4B", "(", "latest", "README.md"])
def test_a_tag_is_not_taken_for_one_like_it(tag):
    with pytest.raises(CheckpointError, match="no GGUF file for"):
        choose_model(LISTING, tag, REPO)


def test_a_model_that_is_published_both_whole_and_split_is_one_model():
    parts = [f"coder-q4_k_m-0000{number}-of-00002.gguf" for number in (1, 2)]
    listing = [*parts, "coder-q4_k_m.gguf"]
    assert choose_model(listing, "Q4_K_M", REPO) == choose_model(listing, None, REPO) == ["coder-q4_k_m.gguf"]
    assert choose_model(listing, parts[0], REPO) == parts


def test_a_refusal_lists_tags_that_each_name_one_model():
    with pytest.raises(CheckpointError, match="2 GGUF models for Q6_K"):
        choose_model(LISTING, "Q6_K", REPO)
    with pytest.raises(CheckpointError, match=f"as in {REPO}:Q4_K_M") as caught:
        choose_model(LISTING, None, REPO)
    tags = str(caught.value).partition("The choices are ")[2].removesuffix(".").split(", ")
    assert len({choose_model(LISTING, tag, REPO)[0] for tag in tags}) == len(tags) == 12


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "published"
    (folder / "Q8_0").mkdir(parents=True)
    for name in ("Tiny-Q4_K_M.gguf", "Tiny-UD-Q4_K_M.gguf", "mmproj-Q4_K_M.gguf"):
        shutil.copyfile(LLAMA, folder / name)
    for part, name in zip(SPLIT, PARTS, strict=True):
        shutil.copyfile(part, folder / name)
    return folder


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    with Hub() as hub:
        hub.publish(folder)
        hub.stand_in(monkeypatch, tmp_path)
        yield hub


def files_of(checkpoint):
    return sorted({info.file for info in checkpoint.tensors.values()})


def fetched(model, revision=None):
    checkpoint = open_checkpoint(str(model), revision)
    fetch_checkpoint(checkpoint)
    return checkpoint


def failure(model):
    with pytest.raises(CheckpointError) as caught:
        fetched(model)
    return caught.value.problems[0].code


def cached(tmp_path):
    return sorted(path.name for path in tmp_path.glob("cache/*/snapshots/**/*.gguf"))


def test_a_file_any_part_a_folder_and_a_folder_with_a_tag(folder):
    names = [folder / PARTS[0], folder / PARTS[1], folder / "Q8_0", f"{folder}:q8_0", f"{folder}/:{PARTS[1]}"]
    assert {fetched(name).fingerprint for name in names} == {fetched(SPLIT[0]).fingerprint}
    assert files_of(fetched(f"{folder}:Q4_K_M")) == ["Tiny-Q4_K_M.gguf"]
    assert failure(folder) == "ambiguous_files"
    assert failure(f"{folder}:Q5_0") == failure(f"{TINY / 'base'}:Q4_0") == "model_not_found"
    assert failure(f"{folder}/Q8_0:../Tiny-Q4_K_M.gguf") == failure(f"{folder}:") == "model_not_found"


def test_a_file_is_known_by_its_first_bytes(tmp_path):
    assert files_of(fetched(shutil.copyfile(LLAMA, tmp_path / "sha256-0123"))) == ["sha256-0123"]


def test_safetensors_come_first_unless_a_gguf_is_named(tmp_path):
    both = shutil.copytree(TINY / "base", tmp_path / "both")
    shutil.copyfile(LLAMA, both / "Tiny-Q4_K_M.gguf")
    assert fetched(both).gguf_keys is read_gguf_keys(str(both)) is None
    assert fetched(f"{both}:Q4_K_M").config == fetched(LLAMA).config
    assert failure(f"{both}:config.json") == "model_not_found"
    for path in both.glob("*.safetensors"):
        path.unlink()
    (both / "model.safetensors.index.json").write_text('{"weight_map": {"a": "gone.safetensors"}}')
    assert fetched(both).config == fetched(LLAMA).config


def test_ranks_get_no_vocabulary_and_find_their_own_copy(tmp_path):
    path = shutil.copyfile(LLAMA, tmp_path / "model.gguf")
    checkpoint = open_checkpoint(str(path))
    sent = pickle.loads(pickle.dumps(checkpoint))
    assert "tokenizer.ggml.tokens" in checkpoint.gguf_keys.keys() - sent.gguf_keys.keys()
    assert fetch_checkpoint(sent) == []
    shutil.copyfile(GGUF / "llama-every-type" / "model.gguf", path)
    with pytest.raises(CheckpointError, match="differ from those"):
        fetch_checkpoint(sent)
    path.unlink()
    with pytest.raises(CheckpointError, match="There is no file"):
        fetch_checkpoint(sent)


def inspect(model, tmp_path):
    """The report, and the commits that the operator would pin."""
    log = tmp_path / "termination-log"
    app = typer.Typer()
    app.command()(inspect_command)
    result = CliRunner().invoke(app, [str(model), "--json"], env={"QUANTSERVE_TERMINATION_LOG": str(log)})
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout), json.loads(log.read_text())["commits"]


def test_inspect_reads_only_headers_and_pins_only_what_is_on_the_hub(hub, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(cursor, "_FIRST_READ", 1024)
    remote, commits = inspect(f"{REPO}:Q8_0", tmp_path)
    assert commits["model"] == commits["tokenizer"] == hub.head
    assert hub.bytes_sent < 50_000 and cached(tmp_path) == []
    local, commits = inspect(folder / PARTS[0], tmp_path)
    assert not any(commits.values())
    assert {key for key in remote if remote[key] != local[key]} <= {"model", "commit"}


def test_only_the_chosen_files_are_downloaded_and_then_need_no_hub(hub, tmp_path, monkeypatch):
    assert failure(REPO) == "ambiguous_files"
    assert failure(f"{REPO}:Q4_K") == "model_not_found"
    first = fetched(f"{REPO}:q8_0")
    assert cached(tmp_path) == [part.removeprefix("Q8_0/") for part in PARTS]

    hub.requests.clear()
    assert fetched(f"{REPO}:Q8_0", hub.head).fingerprint == first.fingerprint
    assert read_gguf_keys(f"{REPO}:Q8_0", hub.head) == first.gguf_keys
    assert hub.requests == []
    hub.outage = 503
    assert files_of(fetched(f"{REPO}:Q8_0")) == PARTS
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert inspect(f"{REPO}:Q8_0", tmp_path)[1]["model"] == hub.head
    # The one that happens to be cached stands in for no other.
    assert failure(REPO) == failure(f"{REPO}:Q4_K_M") == "hub_unreachable"


def test_two_models_of_one_commit_have_their_own_fingerprints(hub):
    plain, other = fetched(f"{REPO}:Q4_K_M"), fetched(f"{REPO}:UD-Q4_K_M")
    assert files_of(other) == ["Tiny-UD-Q4_K_M.gguf"] and plain.fingerprint != other.fingerprint


def test_a_repository_of_one_model_needs_no_tag(hub):
    hub.publish(SPLIT[0].parent)
    del hub.commits[hub.head]["expected.safetensors"]
    assert files_of(fetched(REPO)) == [part.name for part in SPLIT]


def test_a_cache_that_another_program_filled_serves_offline(hub, monkeypatch):
    for name in PARTS:
        hf_hub_download(REPO, name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert files_of(fetched(f"{REPO}:Q8_0")) == PARTS
