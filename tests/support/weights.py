"""Looks at what the formats decode, without the engine."""

import torch

from quantserve.formats import describe_weight


def dense(weight):
    return weight.float() if isinstance(weight, torch.Tensor) else weight.dequantize()


def load_whole(stored):
    return dense(stored.load(range(stored.shape[0]), range(stored.shape[1])))


def transformers_model(checkpoint, quantize=None):
    """transformers' Llama over the weights as we decode them, and the description of each matrix."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = {key: value for key, value in checkpoint.config.items() if key != "quantization_config"}
    model, weights = LlamaForCausalLM(LlamaConfig(**config)).float().eval(), []
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.data = checkpoint.read(name).float()
            continue
        scheme = quantize if "_proj" in name else None
        weights.append(describe_weight(checkpoint, name.removesuffix(".weight"), tuple(parameter.shape), scheme))
        parameter.data = load_whole(weights[-1])
    return model, weights


def assert_rectangles_match(stored, whole, rng, count=6):
    """Any rectangle decodes to exactly that part of the whole, however it cuts words, groups and blocks."""
    height, width = stored.shape
    rectangles = [(range(height - 1, height), range(width - 1, width)), (range(height), range(width // 2, width))]
    rectangles += [[range(*sorted(rng.sample(range(size + 1), 2))) for size in stored.shape] for _ in range(count)]
    for rows, columns in rectangles:
        part = stored.load(rows, columns)
        assert torch.equal(dense(part), whole[rows.start : rows.stop, columns.start : columns.stop]), (rows, columns)
        if not isinstance(part, torch.Tensor):
            assert part.codes.dtype == torch.uint8
            assert part.codes.is_contiguous() and part.scales.is_contiguous()
            assert int(part.codes.max()) < 2**part.bits
            assert part.scales.shape == (len(rows), int(part.column_groups().max()) + 1)
