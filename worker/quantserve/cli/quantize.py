"""`quantserve quantize`."""

import math
import signal
import sys
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import typer

from quantserve.api.logs import configure_logging
from quantserve.cli.flags import with_options
from quantserve.cli.quality_options import QualityOptions, show_progress
from quantserve.errors import OptionError
from quantserve.escaping import escape_line
from quantserve.plan import make_plan
from quantserve.plan.fetch import fetch_weights
from quantserve.quality.allocate import Unit, allocate, budget_for_bits, budget_for_memory, find_units
from quantserve.quality.model import Model, check_passages, open_model
from quantserve.quality.passages import BUILT_IN_TEXT, SENSITIVITY_TEXT, Passage, Passages, read_text
from quantserve.quality.schemes import PLAIN_SCHEMES, Scheme
from quantserve.quality.source import Source, describe_source
from quantserve.quality.split import split_passages
from quantserve.settings import option, parse_count, parse_size


@dataclass(frozen=True)
class QuantizeOptions:
    quantization: str | None = option(None, "One scheme for all layers: int4, int8 or fp8.", short="-q")
    bits: float | None = option(None, "The mean bits a weight, scales included, such as 5.5.", minimum=0, maximum=16)
    device_memory: int | None = option(
        None, "Make the best model that fits one device of this size, such as 24Gi.", minimum=1, parse=parse_size
    )
    max_model_len: int | None = option(
        None, "The context that --device-memory must leave room for. Default: 4096.", minimum=2, parse=parse_count
    )
    quantize_embeddings: bool = option(False, "Let --bits or --device-memory quantize the embedding and the head too.")
    text: str | None = option(None, "A UTF-8 file to calibrate on.")
    calibration_tokens: int = option(32768, "About how many tokens of it to use.", minimum=1, parse=parse_count)

    def __post_init__(self) -> None:
        if [self.quantization, self.bits, self.device_memory].count(None) != 2:
            raise OptionError("Give exactly one of --quantization int4, --bits 5.5 and --device-memory 24Gi.")
        if self.quantization is not None and self.scheme not in PLAIN_SCHEMES:
            raise OptionError(
                f"compressed-tensors cannot hold --quantization {self.quantization}. "
                f"Choose one of {', '.join(PLAIN_SCHEMES)}, or give --bits."
            )
        if self.quantization and self.quantize_embeddings:
            raise OptionError("--quantize-embeddings needs --bits or --device-memory, in place of --quantization.")
        if self.max_model_len and not self.device_memory:
            raise OptionError("--max-model-len matters only with --device-memory. Leave it out.")

    @property
    def scheme(self) -> str | None:
        return self.quantization and self.quantization.lower()


@with_options
def quantize(
    name: Annotated[str, typer.Argument(metavar="MODEL", help="An unquantized model: a folder or a hub id.")],
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="Where to write. It must be new, or empty.")],
    options: QuantizeOptions,
    shared: QualityOptions,
) -> None:
    """Write a quantized compressed-tensors checkpoint, and measure what it lost."""
    from quantserve.quality.folder import new_folder
    from quantserve.quality.quantize import plain_schemes, write_quantized
    from quantserve.quality.sensitivity import measure_sensitivity

    configure_logging("text")
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) is signal.SIG_DFL:  # so that the unfinished folder is removed
            signal.signal(ending, lambda number, _: sys.exit(128 + number))
    model = open_model(shared.for_model(name))
    source = describe_source(model.plan, with_embeddings=options.quantize_embeddings)
    calibration: list[Passage] = []
    unseen: list[Passage] = []
    if options.text is not None:
        calibration, unseen = split_passages(_read(Path(options.text), model, shared), options.calibration_tokens)

    with new_folder(folder.expanduser()) as draft, show_progress() as progress:
        if options.scheme:
            schemes = plain_schemes(source, options.scheme)
            fetch_weights(model.plan)
        else:
            units = find_units(source)
            budget = _budget(source, units, options, shared)
            passages = calibration or list(_read(SENSITIVITY_TEXT, model, shared))
            fetch_weights(model.plan)
            schemes = allocate(units, measure_sensitivity(source, passages, progress), budget)
        write_quantized(source, schemes, draft, progress, calibration=calibration, as_on_load=options.scheme)

    print(escape_line(f"Wrote {folder}, with {_describe(source, schemes)}."), flush=True)
    if model.tokenizer is None:
        print("The model has no tokenizer files, so no text can show what it lost.")
    elif unseen:
        _compare(model, folder, Passages(unseen), f"{options.text} that were kept out of calibration", shared)
    else:
        _compare(model, folder, _read(BUILT_IN_TEXT, model, shared), "the built-in text", shared)


def _read(path: Path, model: Model, shared: QualityOptions) -> Passages:
    passages = Passages(read_text(path, model.needed_tokenizer(), shared.window_for(model.plan)))
    check_passages(model, passages)
    return passages


def _budget(source: Source, units: list[Unit], options: QuantizeOptions, shared: QualityOptions) -> int:
    if options.device_memory is None:
        assert options.bits is not None
        return budget_for_bits(source, units, options.bits)
    # `--device auto` stays undecided, and then counts as a GPU: the checkpoint may be meant for another machine.
    served = make_plan(replace(source.plan.options, device=shared.device, max_model_len=options.max_model_len))
    served.raise_problems()
    return budget_for_memory(source, units, served, options.device_memory)


def _describe(source: Source, schemes: dict[str, Scheme]) -> str:
    counts: Counter[int] = Counter()
    bits = 0
    for module, scheme in schemes.items():
        counts[scheme.bits] += math.prod(source.matrices[module].shape)
        bits += scheme.size_bits(source.matrices[module].shape)
    shares = ", ".join(f"{count / counts.total():.0%} at {width} bits" for width, count in sorted(counts.items()))
    return f"{bits / counts.total():.2f} bits for each quantized weight, scales included: {shares}"


def _compare(model: Model, folder: Path, passages: Passages, source: str, shared: QualityOptions) -> None:
    from quantserve.quality.compare import compare_models
    from quantserve.quality.report import print_summary, summarize

    options = replace(shared, revision=None, tokenizer=None).for_model(str(folder.expanduser().resolve()))
    written = open_model(options, str(folder))
    with show_progress() as progress:
        comparison = compare_models(model, [written], passages, progress)
    print_summary(summarize(comparison), source)
