"""Random inputs for the Triton kernels' tests, their compilation and their benchmark. Needs only torch."""

from dataclasses import dataclass, replace
from itertools import accumulate

import torch

from quantserve_kernels.grouped import Member
from quantserve_kernels.ops import Batch
from quantserve_kernels.routing import Routing, Scoring
from quantserve_kernels.weight import ActivationScheme, Codes, QuantWeight, standard_table

PAGE = 16


@dataclass(frozen=True)
class Scheme:
    kind: Codes
    bits: int
    group_size: int | None  # None: one scale a row
    zeros: bool = False
    activations: torch.dtype | None = None
    offsets: bool = False


SCHEMES = {
    "int4": Scheme(Codes.INTEGER, 4, 128),
    "int4-g32": Scheme(Codes.INTEGER, 4, 32),
    "int4-g64-asym": Scheme(Codes.INTEGER, 4, 64, zeros=True),
    "nf4": Scheme(Codes.LOOKUP, 4, 64),
    "nvfp4": Scheme(Codes.E2M1, 4, 16),
    "w8a8": Scheme(Codes.INTEGER, 8, None, activations=torch.int8),
    "fp8": Scheme(Codes.E4M3, 8, None, activations=torch.float8_e4m3fn),
}
BLOCK_SCHEMES = {  # GGUF's types, and what else it takes to reach every form. They are not benchmarked.
    "q2_k": Scheme(Codes.INTEGER, 4, 16, offsets=True),
    "q3_k": Scheme(Codes.INTEGER, 4, 16),
    "q4_k": Scheme(Codes.INTEGER, 4, 32, offsets=True),
    "q5_0": Scheme(Codes.INTEGER, 5, 32),
    "q5_k": Scheme(Codes.INTEGER, 5, 32, offsets=True),
    "q6_k": Scheme(Codes.INTEGER, 6, 16),
    "iq2_s": Scheme(Codes.LOOKUP, 4, 16),
    "int8-asym": Scheme(Codes.INTEGER, 8, 32, zeros=True),
    "int8-offsets": Scheme(Codes.INTEGER, 8, 32, offsets=True),
}
KINDS = SCHEMES | {"mxfp4": Scheme(Codes.E2M1, 4, 32), "fp8-block": Scheme(Codes.E4M3, 8, 128), "unquantized": None}
# Of gpt-oss, Gemma 4 and Nemotron, each in a format that may not divide it.
ODD_WIDTHS = [("mxfp4", 2880), ("int4", 704), ("fp8-block", 2112), ("nvfp4", 1856), ("int4-g64-asym", 2688)]
ROUTERS = {  # with the number of experts
    "mixtral": (8, Routing(scoring=Scoring.SOFTMAX, top_k=2, normalize=True)),
    "deepseek-v3": (256, Routing(scoring=Scoring.SIGMOID, top_k=8, normalize=True, scale=2.5, groups=8, top_groups=4)),
    "qwen3.5-397b": (512, Routing(scoring=Scoring.SOFTMAX, top_k=10, normalize=True)),
}


def random_weight(scheme, rows, columns, device="cpu"):
    """Each group has its own scale, of either sign, and each row its own size, so that a misplaced one shows."""
    size = scheme.group_size or columns
    groups = -(-columns // size)
    codes = torch.randint(2**scheme.bits, (rows, columns), dtype=torch.uint8, device=device)
    if scheme.kind is Codes.E4M3:
        codes = torch.where(codes & 0x7F == 0x7F, 0, codes)  # NaN
    if scheme.kind is Codes.LOOKUP:
        table = torch.special.ndtri(torch.linspace(0.03, 0.96, 16)) / 2
    else:
        table = standard_table(scheme.kind, scheme.bits)
    scales = (0.5 + torch.rand(rows, groups, device=device)) * torch.randn(rows, groups, device=device).sign()
    row_scale = (0.5 + torch.rand(rows, device=device)) / (float(table.nan_to_num().std()) * columns**0.5)
    half = 2 ** (scheme.bits - 1)
    zeros = torch.randint(-half, half, (rows, groups), dtype=torch.int8, device=device) if scheme.zeros else None
    activations = scheme.activations and ActivationScheme(scheme.activations)
    return QuantWeight(
        codes=codes,
        bits=scheme.bits,
        kind=scheme.kind,
        table=table.to(device),
        scales=scales.half(),
        group_size=size,
        zeros=zeros,
        offsets=torch.randn(rows, groups, device=device) * half / 2 if scheme.offsets else None,
        row_scale=row_scale,
        activations=activations,
    )


def random_fp8_blocks(rows, columns):
    return replace(
        random_weight(KINDS["fp8-block"], rows, columns), activations=ActivationScheme(torch.float8_e4m3fn, 128)
    )


def random_nvfp4(rows, columns):
    """With scales as a checkpoint holds them."""
    weight = random_weight(SCHEMES["nvfp4"], rows, columns)
    scales = (weight.scales.float().abs() ** 3 * 130).to(torch.float8_e4m3fn)
    return replace(weight, scales=scales, row_scale=weight.row_scale / 200)


def random_matrix(scheme, rows, columns, device="cpu"):
    """Unquantized if `scheme` is None."""
    if scheme is None:
        return torch.empty(rows, columns, dtype=torch.bfloat16, device=device).normal_(std=columns**-0.5)
    return random_weight(scheme, rows, columns, device)


def act_order(weight, columns=None):
    """The weight with a random column order. Fewer `columns` are a rank's share, whose groups are cut unevenly."""
    order = torch.randperm(weight.shape[1], device=weight.codes.device)[:columns]
    return replace(weight, codes=weight.codes[:, :columns], group_index=order // weight.group_size)


def whole_members(weights, first=0):
    """A group's members, each a whole matrix."""
    return (Member(index=index, first_output=0, weight=weight) for index, weight in enumerate(weights, first))


def random_choices(tokens, experts, top_k, device):
    return torch.rand(tokens, experts, device=device).topk(top_k).indices.int()


def make_batch(sequences, device, reads=None, writes=None):
    """`sequences` are (new tokens, context length); a length of 0 is padding. Pages are scattered."""
    width = max(1, *(-(-length // PAGE) for _, length in sequences))
    tables = torch.randperm(len(sequences) * width).view(-1, width).tolist()
    slots = [
        table[at // PAGE] * PAGE + at % PAGE if length else -1
        for table, (count, length) in zip(tables, sequences, strict=True)
        for at in range(length - count, length)
    ]
    counts, lengths = zip(*sequences, strict=True)
    columns = {
        "slots": slots,
        "query_starts": [0, *accumulate(counts)],
        "context_lengths": lengths,
        "block_tables": tables,
        "state_reads": reads or [-1] * len(counts),
        "state_writes": writes or [-1] * len(slots),
    }
    tensors = {name: torch.tensor(column, dtype=torch.int32).to(device) for name, column in columns.items()}
    return Batch(**tensors, longest_query=max(counts))
