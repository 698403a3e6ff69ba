"""The verdict on a model's generation_config.json, for `inspect`, which starts no replica."""

from __future__ import annotations

from quantserve.checkpoint import side_files
from quantserve.plan.plan import Plan
from quantserve.plan.vocabulary import tokenizer_folder
from quantserve.text.generation import load_end_ids, load_generation_defaults
from quantserve.text.generation_file import read_generation_file
from quantserve.text.tokenizer import load_tokenizer


def check_generation_config(plan: Plan, *, own_sampling: bool) -> None:
    """Raises what `serve` would. `own_sampling` is false if the sampling defaults come from elsewhere."""
    folder = side_files(plan.options.model, plan.checkpoint.commit)
    tokenizer = None
    if read_generation_file(folder).has("stop_strings"):  # nothing else needs it, and it is slow to load
        tokenizer = load_tokenizer(tokenizer_folder(plan))
    if own_sampling:
        load_generation_defaults(folder, tokenizer)
    else:
        load_end_ids(folder, tokenizer)
