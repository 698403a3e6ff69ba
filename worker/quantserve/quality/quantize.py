"""Write a model's quantized checkpoint, one matrix at a time."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
from rich.progress import Progress

from quantserve.checkpoint import side_files
from quantserve.errors import OptionError
from quantserve.formats import on_load
from quantserve.quality.calibrate import calibrate, read_whole
from quantserve.quality.export import make_config, tensors_of
from quantserve.quality.folder import Draft
from quantserve.quality.passages import Passage
from quantserve.quality.rounding import round_to_nearest
from quantserve.quality.schemes import PLAIN_SCHEMES, Scheme
from quantserve.quality.source import Source
from quantserve_kernels.weight import QuantWeight


def plain_schemes(source: Source, name: str) -> dict[str, Scheme]:
    scheme = PLAIN_SCHEMES[name]
    for module, weight in source.matrices.items():
        if scheme.group_size and weight.shape[1] % scheme.group_size:
            raise OptionError(
                f"{module} has {weight.shape[1]} inputs, and compressed-tensors needs whole groups of "
                f"{scheme.group_size}. Use --bits, which gives such a matrix 8 bits, or --quantization int8."
            )
    return dict.fromkeys(source.matrices, scheme)


def write_quantized(
    source: Source,
    schemes: Mapping[str, Scheme],
    draft: Draft,
    progress: Progress,
    *,
    calibration: Sequence[Passage] = (),
    as_on_load: str | None = None,
) -> None:
    """Without `calibration`, `as_on_load` names the scheme of `--quantization` whose very weights are wanted."""
    checkpoint = source.plan.checkpoint
    device = torch.device(source.plan.options.device)
    sizes = {module: math.prod(weight.shape) for module, weight in source.matrices.items()}
    tokens = sum(len(passage.ids) for passage in calibration)
    task = progress.add_task(f"Calibrating on {tokens:,} tokens" if tokens else "Quantizing", total=sum(sizes.values()))

    def save(module: str, weight: QuantWeight) -> None:
        for name, tensor in tensors_of(source, module, weight, schemes[module]).items():
            draft.add(name, tensor)
        progress.advance(task, sizes.pop(module))

    if calibration:
        calibrate(source, schemes, calibration, device, save)
    for module in list(sizes):
        dense = source.matrices[module]
        if as_on_load:
            weight = on_load.describe(dense, as_on_load).load(*map(range, dense.shape))
            assert isinstance(weight, QuantWeight)
            save(module, weight)
        else:
            save(module, round_to_nearest(read_whole(dense, device), schemes[module]))

    replaced = {name for weight in source.matrices.values() for name in weight.tensors}
    for name in checkpoint.tensors:
        if name not in replaced:
            draft.add(name, checkpoint.read(name))
    draft.finish(make_config(source, schemes), side_files(checkpoint.name, checkpoint.commit), source.other_tokenizer)
