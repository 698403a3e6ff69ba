"""Time a decoder layer's four products in each format, against cuBLAS and torch's int4 kernel."""

from functools import partial

import torch

from benchmarks.gpu_results import BASELINE
from quantserve_kernels.cuda import TritonOps
from quantserve_kernels.cuda.timing import BEYOND_CACHE, seconds_each
from tests.support.gpu_inputs import SCHEMES, random_weight
from tests.support.gpu_model import layer_shapes

TORCH_INT4 = "torch int4"
_TORCH_GROUP = 128


def fused_shapes(config):
    """As the model runs them: q, k and v; o; gate and up; down."""
    q, k, v, o, gate, up, down = (shape for shape in layer_shapes(config).values() if len(shape) == 2)
    return [(q[0] + k[0] + v[0], q[1]), o, (gate[0] + up[0], gate[1]), down]


def torch_int4(ops, outputs, columns):
    """The bytes that it reads, and a function of x. Its CPU twin stands in under the interpreter."""
    scales = torch.full((columns // _TORCH_GROUP, outputs, 2), 0.01, dtype=torch.bfloat16, device=ops.device)
    if ops.device.type == "cuda":
        codes = torch.randint(256, (outputs, columns // 2), dtype=torch.uint8, device=ops.device)
        packed, multiply = torch._convert_weight_to_int4pack(codes, 8), torch._weight_int4pack_mm
    else:
        codes = torch.randint(16, (outputs, columns), dtype=torch.int32)
        packed, multiply = torch._convert_weight_to_int4pack_for_cpu(codes, 1), torch._weight_int4pack_mm_for_cpu
    return packed.nbytes + scales.nbytes, lambda x: multiply(x, packed, _TORCH_GROUP, scales)


def product(ops, name, outputs, columns):
    if name == TORCH_INT4:
        return torch_int4(ops, outputs, columns)
    if name == BASELINE:
        packed = ops.pack(ops.empty(outputs, columns).normal_(std=columns**-0.5))
    else:
        packed = ops.pack(random_weight(SCHEMES[name], outputs, columns, ops.device))
    return packed.nbytes, partial(ops.linear, weight=packed)


def time_layer(device, name, config, row_counts):
    """For each number of rows, a layer's bytes and its seconds."""
    ops, shapes = TritonOps(device, torch.bfloat16), fused_shapes(config)
    layers = [[product(ops, name, *shape) for shape in shapes]]
    nbytes = sum(size for size, _ in layers[0])
    while device.type == "cuda" and len(layers) < 8 and (len(layers) - 1) * nbytes < BEYOND_CACHE:
        layers.append([product(ops, name, *shape) for shape in shapes])
    ops.prepare(max(row_counts))
    seconds = []
    for rows in row_counts:
        inputs = [ops.empty(rows, columns).normal_() for _, columns in shapes]
        calls = [partial(run, x) for layer in layers for (_, run), x in zip(layer, inputs, strict=True)]
        seconds.append(len(shapes) * seconds_each(device, calls, rounds=5 if device.type == "cuda" else 1))
    return [nbytes] * len(seconds), seconds
