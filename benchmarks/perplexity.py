#!/usr/bin/env python3
"""Compare a GGUF's token ids and perplexity with llama.cpp's, on 4,096 tokens of Python's manual.

perplexity.py MODEL.gguf LLAMA_CPP_BIN
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch

from quantserve import Engine
from quantserve.checkpoint import read_gguf_keys
from quantserve.text.gguf.keys import TextKeys
from quantserve.text.gguf.tokenizer import load_gguf_tokenizer

WINDOWS, LENGTH = 8, 512
TEXT = "\n".join(topics.values())[:30_000].strip()  # llama-perplexity drops a last newline


def run_llama_cpp(program: Path, model: str, *flags: str) -> subprocess.CompletedProcess[str]:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        file.write(TEXT)
        file.flush()
        command = [program, "-m", model, "-f", file.name, "--no-escape", *flags]
        return subprocess.run(command, capture_output=True, text=True, errors="replace", check=True)


def their_perplexity(programs: Path, model: str) -> float:
    done = run_llama_cpp(programs / "llama-perplexity", model, "-c", str(LENGTH), "--chunks", str(WINDOWS))
    return float(re.search(r"Final estimate: PPL = (\S+)", done.stdout + done.stderr)[1])


def our_perplexity(model: str, tokens: list[int], bos: list[int]) -> float:
    """As in llama-perplexity, a BOS replaces each window's first token, and only the second half is scored."""
    losses = []
    with Engine(model, device="cpu", verify=False, max_model_len=2 * LENGTH, kv_cache_memory_bytes="256Mi") as engine:
        for start in range(0, WINDOWS * LENGTH, LENGTH):
            window = bos + tokens[start + len(bos) : start + LENGTH]
            positions = torch.arange(LENGTH // 2, LENGTH - 1)
            losses.append(-engine.score(window)[positions, torch.tensor(window)[positions + 1]])
    return float(torch.cat(losses).mean().exp())


def compare(model: str, programs: Path) -> dict[str, float]:
    tokenizer = load_gguf_tokenizer(TextKeys(model, read_gguf_keys(model)))
    tokens = tokenizer.encode(TEXT)
    if tokens != json.loads(run_llama_cpp(programs / "llama-tokenize", model, "--ids").stdout):
        sys.exit("The token ids differ from llama.cpp's, so the perplexities cannot be compared.")
    theirs = their_perplexity(programs, model)
    ours = our_perplexity(model, tokens, bos=tokenizer.encode(""))
    return {"quantserve": round(ours, 4), "llama.cpp": theirs, "ratio": round(ours / theirs, 4)}


if __name__ == "__main__":
    print(json.dumps(compare(sys.argv[1], Path(sys.argv[2]))))
