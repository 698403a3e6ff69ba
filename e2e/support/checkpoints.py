"""The checkpoints that the disposable cluster's pods find under /checkpoints. Run as a module to write them."""

import os
import shutil
from pathlib import Path

HUB_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"

SMOL = "file:///checkpoints/smol"
SCRAMBLED = "file:///checkpoints/scrambled"  # SmolLM2 with its layers' rows shuffled: valid headers, garbage output
TINY = "file:///checkpoints/tiny"  # random weights, no tokenizer, 256 positions; quick to start
TALKER = "file:///checkpoints/talker"  # random weights, but a tokenizer and a chat template
MISSING_SHARD = "file:///checkpoints/missing-shard"


def folder():
    return Path(os.environ["E2E_WORK"]) / "checkpoints"


def write(root):
    import torch
    from huggingface_hub import snapshot_download
    from safetensors.torch import load_file, save_file

    from tests.support.answers import save_talker
    from tests.support.checkpoints import random_llama, write_checkpoint

    shutil.copytree(snapshot_download(HUB_ID, allow_patterns=["*.json", "model.safetensors"]), root / "smol")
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

    for path in [root, *root.rglob("*")]:
        path.chmod(0o755 if path.is_dir() else 0o644)


if __name__ == "__main__" and not folder().exists():
    draft = folder().with_suffix(".partial")
    shutil.rmtree(draft, ignore_errors=True)
    write(draft)
    draft.rename(folder())
