"""The checkpoints that the disposable cluster's pods find under /checkpoints. Run as a module to write them."""

import os
import shutil
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

HUB_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE_HUB_ID = "ibm-granite/granite-3.1-1b-a400m-instruct"

SMOL = "file:///checkpoints/smol"
SCRAMBLED = "file:///checkpoints/scrambled"  # SmolLM2 with its layers' rows shuffled: valid headers, garbage output
TINY = "file:///checkpoints/tiny"  # random weights, no tokenizer, 256 positions; quick to start
TALKER = "file:///checkpoints/talker"  # random weights, but a tokenizer and a chat template
GRANITE = "file:///checkpoints/granite"  # a real mixture of experts
TINY_EXPERTS = "file:///checkpoints/tiny-experts"  # random weights, and a tokenizer
MISSING_SHARD = "file:///checkpoints/missing-shard"


def folder():
    return Path(os.environ["E2E_WORK"]) / "checkpoints"


def download(hub_id, target):
    shutil.copytree(snapshot_download(hub_id, allow_patterns=["*.json", "model.safetensors"]), target)


def write(root):
    import torch
    from safetensors.torch import load_file, save_file

    from tests.support.answers import save_talker
    from tests.support.checkpoints import random_llama, write_checkpoint
    from tests.support.tiny_models import save_tiny_model
    from tests.support.tokenizers import save_tokenizer

    for name, hub_id in (("smol", HUB_ID), ("granite", GRANITE_HUB_ID)):
        download(hub_id, root / name)
    shutil.copytree(Path(__file__).parents[2] / "tests/fixtures/tiny/base", root / "tiny")
    (root / "tiny/expected.safetensors").unlink()

    shutil.copytree(root / "smol", root / "scrambled", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.manual_seed(0)
    tensors = load_file(root / "smol/model.safetensors")
    shuffled = {name: t[torch.randperm(len(t))] if "_proj" in name else t for name, t in tensors.items()}
    save_file(shuffled, root / "scrambled/model.safetensors")

    write_checkpoint(root / "missing-shard", random_llama(), shards=2)
    max((root / "missing-shard").glob("*.safetensors")).unlink()

    save_talker(root / "talker")

    vocab_size = save_tokenizer(root / "tiny-experts")
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    save_tiny_model(root / "tiny-experts", "qwen3_moe", vocab_size=vocab_size, **experts)


def ensure(root, checkpoints, write):
    if all((root / Path(name).name).exists() for name in checkpoints):
        return
    draft = root.with_suffix(".partial")
    for stale in (draft, root):
        shutil.rmtree(stale, ignore_errors=True)
    write(draft)
    for path in [draft, *draft.rglob("*")]:
        path.chmod(0o755 if path.is_dir() else 0o644)
    draft.rename(root)


if __name__ == "__main__":
    if sys.argv[1:] == ["demo"]:
        ensure(folder(), [SMOL], lambda root: download(HUB_ID, root / "smol"))
    else:
        ensure(folder(), [SMOL, SCRAMBLED, TINY, TALKER, GRANITE, TINY_EXPERTS, MISSING_SHARD], write)
