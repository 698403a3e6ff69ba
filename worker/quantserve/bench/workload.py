"""What to send and when."""

from __future__ import annotations

import random
from dataclasses import dataclass

from quantserve.errors import OptionError
from quantserve.settings import option

# Ids that every vocabulary has, and words that are one token in most.
TOKEN_IDS = range(32, 256)
WORDS = ("air", "book", "city", "day", "door", "game", "hand", "home", "idea", "line", "name", "room", "time", "war")


@dataclass(frozen=True)
class Workload:
    num_prompts: int | None = option(None, "Requests in a round. Default: 4 for each stream, at least 8.", minimum=1)
    max_concurrency: int | None = option(
        None, "The most requests in flight. Default: 1, or no limit with --request-rate.", minimum=1
    )
    request_rate: float | None = option(None, "Mean arrivals a second, as a Poisson process.", minimum=0.001)
    input_len: int = option(128, "Tokens in each prompt, the shared prefix included.", minimum=1)
    output_len: int = option(128, "Tokens in each answer.", minimum=1)
    prefix_len: int = option(0, "Leading tokens that prompts share.", minimum=0)
    num_prefixes: int = option(1, "How many different shared prefixes there are.", minimum=1)
    api: str = option(
        "completions",
        "completions sends token ids, so lengths are exact; chat sends as many words.",
        choices=("completions", "chat"),
    )
    ignore_eos: bool = option(True, "Ask for answers of full length. Not every server knows the parameter.")
    rounds: int | None = option(None, "Times to run the load on each server. Default: 1, or 3 to compare.", minimum=1)
    seed: int | None = option(None, "Repeats the prompts of an earlier run, which a server may still have cached.")

    def __post_init__(self) -> None:
        if self.prefix_len > self.input_len:
            raise OptionError(
                f"--prefix-len {self.prefix_len} is part of --input-len {self.input_len}: raise --input-len."
            )

    @property
    def requests(self) -> int:
        return self.num_prompts or max(8, 4 * (self.max_concurrency or 1))

    @property
    def concurrency(self) -> int:
        return self.max_concurrency or (self.requests if self.request_rate else 1)


@dataclass(frozen=True)
class Arrival:
    seconds: float  # after the start of the round
    prompt: list[int]


def draw_round(workload: Workload, rng: random.Random) -> list[Arrival]:
    prefixes = [rng.choices(TOKEN_IDS, k=workload.prefix_len) for _ in range(workload.num_prefixes)]
    arrivals, seconds = [], 0.0
    for index in range(workload.requests):
        rest = rng.choices(TOKEN_IDS, k=workload.input_len - workload.prefix_len)
        arrivals.append(Arrival(seconds, prefixes[index % len(prefixes)] + rest))
        if workload.request_rate:
            seconds += rng.expovariate(workload.request_rate)
    return arrivals


def as_words(prompt: list[int]) -> str:
    return " ".join(WORDS[token % len(WORDS)] for token in prompt)
