"""A layer's adapters for the kernels' tests, with every kind of entry."""

import torch

from quantserve_kernels.low_rank import Entry, LowRank, padded, to_panels

VOCABULARY = 9


def random_low_rank(ops, inputs, widths):
    """Slot 0 is empty. Also returns `apply(slot, x, out)`, which works on the matrices as they were before packing."""
    pieces, plain = [torch.zeros(16)], {}

    def put(values):
        offset = sum(map(len, pieces))
        pieces.append(torch.nn.functional.pad(values, (0, padded(len(values)) - len(values))))
        return offset

    def random(*shape):
        return (torch.randn(shape) / shape[-1] ** 0.5).to(ops.cache_dtype).float()

    def entry(slot, segment, width):
        if slot == 0 or (slot, segment) == (1, 1):
            return Entry()
        rank = {1: 16, 2: 70, 3: inputs, 4: 3}[slot]
        down, up = torch.eye(inputs) if slot == 3 else random(rank, inputs), random(width, rank)
        affine = random(2, width, 1)[..., 0] * (slot in (2, 3))
        plain[slot, segment] = down, up, affine
        offsets = {"up": put(to_panels(up))}
        if slot != 3:
            offsets["down"] = put(to_panels(down))
        if affine.any():
            offsets["affine"] = put(affine.flatten())
        if slot == 4:
            offsets["lookup"] = put(torch.arange(VOCABULARY * rank).float())
        return Entry(rank=rank, **offsets)

    def apply(slot, x, out):
        parts = list(out.float().cpu().split(widths))
        for segment, part in enumerate(parts):
            if (slot, segment) in plain:
                down, up, (gain, shift) = plain[slot, segment]
                parts[segment] = part + gain * part + up @ (down @ x.float().cpu()) + shift
        return torch.cat(parts)

    entries = [[Entry(), *(entry(slot, *each) for each in enumerate(widths))] for slot in range(5)]
    layer = LowRank(
        pool=torch.cat(pieces).to(ops.device, ops.cache_dtype),
        entries=torch.tensor(entries, device=ops.device)[:, 1:],
        starts=torch.tensor([0, *widths], device=ops.device).cumsum(0).int(),
        widest=max(widths),
        most_rank=70,
    )
    return layer, apply


def check_look_up(ops):
    layer, _ = random_low_rank(ops, 16, [16])
    out = torch.full((3, 16), -1.0, dtype=ops.dtype, device=ops.device)
    ids, slots = torch.tensor([[8, 2, 5], [4, -1, 1]], dtype=torch.int32, device=ops.device)
    ops.look_up_low_rank(ids, out, layer, slots)
    assert out[0, :3].tolist() == [24, 25, 26]
    assert (out == -1).sum() == 3 * 16 - 3
