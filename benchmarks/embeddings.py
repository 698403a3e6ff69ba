"""Texts embedded a second, beside sentence-transformers on the same cores.

    python -m benchmarks.embeddings [MODEL] [--quantization int8] [--rounds 5]

Each gets the whole list in one call, tokenizing included. They take turns, and each figure is the median of its rounds.
sentence-transformers runs as it comes, in float32, at the best of three batch sizes.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from importlib.resources import files

import torch
from sentence_transformers import SentenceTransformer

from quantserve import Engine

WORKLOADS = {"sentences": (1024, 6, 30), "passages": (256, 60, 180)}  # texts, and their fewest and most words
BATCH_SIZES = (8, 32, 128)


def make_texts(count: int, fewest: int, most: int) -> list[str]:
    words = files("quantserve.quality").joinpath("texts/evaluation.txt").read_text().split()
    noise = random.Random(0)
    starts = [noise.randrange(len(words) - most) for _ in range(count)]
    return [" ".join(words[start : start + noise.randint(fewest, most)]) for start in starts]


def seconds(run: Callable[[], object], clock: Callable[[], float]) -> float:
    began = clock()
    run()
    return clock() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--quantization", default="int8", help="or none")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine; confine it to one core")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    quantization = None if arguments.quantization == "none" else arguments.quantization

    peer = SentenceTransformer(arguments.model, device="cpu")
    with Engine(arguments.model, quantization=quantization, device="cpu") as engine:
        print(f"{arguments.model} at {arguments.quantization}; torch has {torch.get_num_threads()} threads")
        for name, sizes in WORKLOADS.items():
            texts = make_texts(*sizes)
            ours = partial(engine.embed, texts, truncate_prompt_tokens=-1)
            theirs = [partial(peer.encode, texts, batch_size=size, convert_to_tensor=True) for size in BATCH_SIZES]
            cosine = torch.cosine_similarity(ours(), theirs[0]()).min()
            rounds = [[seconds(run, clock) for run in (ours, *theirs)] for _ in range(arguments.rounds)]
            our_rate, *their_rates = (len(texts) / statistics.median(each) for each in zip(*rounds, strict=True))
            best = max(their_rates)
            print(
                f"{name}: {our_rate:.0f} texts/s, against {best:.0f} in batches of "
                f"{BATCH_SIZES[their_rates.index(best)]}: {our_rate / best:.2f}x. The lowest cosine is {cosine:.5f}."
            )


if __name__ == "__main__":
    main()
