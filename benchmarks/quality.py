#!/usr/bin/env python3
"""Make the table in docs/quality.md: our quantizations beside llmcompressor's GPTQ and llama.cpp's Q4_K_M.

    quality.py MODEL Q4_K_M.gguf PYTHON_WITH_LLMCOMPRESSOR WORK_DIR

Both libraries calibrate on the same token ids, from the first half of Python's manual. Scoring reads a part of its
second half, and the built-in text. Folders that are in WORK_DIR already are used again.
"""

import json
import math
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

from quantserve.options import make_options
from quantserve.plan import make_plan
from quantserve.quality.model import open_model
from quantserve.quality.passages import Passages, read_text
from quantserve.quality.split import split_passages

WINDOW, CALIBRATION_TOKENS, SCORED_TOKENS = 512, 8192, 2048
MANUAL = "\n".join(topics[name] for name in sorted(topics))


def run(*arguments: object) -> None:
    subprocess.run(list(map(str, arguments)), check=True)


def quantserve(*arguments: object) -> None:
    run(sys.executable, "-m", "quantserve", *arguments, "--window", WINDOW)


def main(model: str, gguf: str, their_python: str, work: Path) -> None:
    work.mkdir(parents=True, exist_ok=True)
    seen, unseen = work / "seen.txt", work / "unseen.txt"
    seen.write_text(MANUAL[: len(MANUAL) // 2])
    unseen.write_text(topics["typesmapping"])
    assert topics["typesmapping"][:200] not in seen.read_text()
    opened = open_model(make_options(model))

    if not (work / "llmcompressor").exists():
        passages = Passages(read_text(seen, opened.needed_tokenizer(), WINDOW))
        calibration, _ = split_passages(passages, CALIBRATION_TOKENS)
        (work / "ids.json").write_text(json.dumps([passage.ids for passage in calibration]))
        run(their_python, Path(__file__).with_name("to_gptq.py"), model, work / "llmcompressor", work / "ids.json")

    gguf_bits = 8 * make_plan(make_options(gguf)).model.weight_bytes / opened.plan.parameters
    calibrated = ["--text", seen, "--calibration-tokens", CALIBRATION_TOKENS]
    ours = {
        "int4-calibrated": ["--quantization", "int4", *calibrated],
        "5.5-bits": ["--bits", 5.5],
        "size-of-q4_k_m": ["--bits", math.floor(50 * gguf_bits) / 50 - 0.02, "--quantize-embeddings", *calibrated],
    }
    for name, flags in ours.items():
        if not (work / name).exists():
            quantserve("quantize", model, work / name, *flags)

    candidates = ["int4", work / "llmcompressor", gguf, *(work / name for name in ours)]
    quantserve("compare", model, *candidates, "--text", unseen, "--max-tokens", SCORED_TOKENS)
    quantserve("compare", model, *candidates)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3], Path(sys.argv[4]))
