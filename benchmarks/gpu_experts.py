"""Check and time one layer's experts, from the router's logits to their weighted sum."""

from dataclasses import dataclass
from functools import partial

import torch

from quantserve_kernels.activations import Activation
from quantserve_kernels.cuda import TritonOps
from quantserve_kernels.cuda.timing import seconds_each
from quantserve_kernels.reference import ReferenceOps
from quantserve_kernels.routing import Routing, Scoring
from tests.support.gpu_checks import assert_near
from tests.support.gpu_inputs import SCHEMES, random_matrix, whole_members

_TOLERANCE = 0.03  # of the largest result: three roundings of activations and two of weights to bfloat16
_ROUTINGS = 16  # taken in turn, so that no step finds its experts in the L2 cache


@dataclass(frozen=True, kw_only=True)
class Sizes:
    experts: int
    top_k: int
    hidden: int
    width: int


QWEN3_30B = Sizes(experts=128, top_k=8, hidden=2048, width=768)
TOY_EXPERTS = Sizes(experts=3, top_k=2, hidden=128, width=32)


class Layer:
    def __init__(self, ops, sizes, matrices):
        self.ops, self.sizes = ops, sizes
        self.project, self.down = (ops.pack_group(whole_members(part), part[0].shape) for part in matrices)

    def choose(self, logits):
        routing = Routing(scoring=Scoring.SOFTMAX, top_k=self.sizes.top_k, normalize=True)
        return self.ops.route(logits, routing, None, None)

    def __call__(self, x, logits):
        ops, choices = self.ops, self.choose(logits)
        grouping = ops.group_choices(choices.experts, self.sizes.experts)
        gate, up = ops.grouped_linear(x, self.project, grouping).chunk(2, 1)
        results = ops.grouped_linear(ops.activate(Activation.SILU, gate, up), self.down, grouping)
        return ops.combine(results, choices, range(self.sizes.experts))

    def bytes_read(self, logits):
        chosen = len(self.choose(logits).experts.unique())
        return (self.project.nbytes + self.down.nbytes) * chosen / self.sizes.experts


def random_logits(tokens, experts, device):
    """Evenly spaced in a random order, so that no near tie is left to rounding."""
    return torch.rand(tokens, experts, device=device).argsort(1) * (4 / experts)


def time_experts(device, name, sizes, token_counts):
    """For each number of tokens, the bytes of the experts that a step reads, and its seconds. Raises if it is wrong."""
    shapes = (2 * sizes.width, sizes.hidden), (sizes.hidden, sizes.width)
    matrices = [[random_matrix(SCHEMES.get(name), *shape, device) for _ in range(sizes.experts)] for shape in shapes]
    ops = TritonOps(device, torch.bfloat16)
    layer, reference = Layer(ops, sizes, matrices), Layer(ReferenceOps(device, torch.float32), sizes, matrices)
    ops.prepare(max(token_counts))
    routings, rounds = (_ROUTINGS, 5) if device.type == "cuda" else (1, 1)
    nbytes, seconds = [], []
    for tokens in token_counts:
        x = ops.empty(tokens, sizes.hidden).normal_()
        all_logits = [random_logits(tokens, sizes.experts, device) for _ in range(routings)]
        steps = [partial(layer, x, logits) for logits in all_logits]
        calls = [ops.capture(step) or step for step in steps]
        assert_near(calls[0](), reference(x.float(), all_logits[0]), _TOLERANCE)
        nbytes.append(sum(map(layer.bytes_read, all_logits)) / routings)
        seconds.append(seconds_each(device, calls, rounds))
    return nbytes, seconds
