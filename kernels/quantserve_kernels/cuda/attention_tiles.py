"""How much of attention one program takes. `make gpu-compile` shows that each tile fits its chip and spills nothing."""

from dataclasses import dataclass
from typing import NamedTuple

from quantserve_kernels.cuda.gpu import Gpu


@dataclass(frozen=True, kw_only=True)
class Heads:
    """What a tile depends on. It is the same in all of a layer's steps, so that none is compiled while serving."""

    key_dim: int
    value_dim: int
    group: int  # query heads for each KV head
    is_fp8: bool

    @property
    def is_wide(self) -> bool:
        return self.key_dim > 256

    @property
    def is_latent(self) -> bool:
        return self.key_dim > self.value_dim


class AttentionTile(NamedTuple):
    rows: int
    keys: int
    warps: int = 8
    # Triton shares the stages between the page table and the pages. Five keep a tile in flight; three keep none.
    stages: int = 5


def short_tile(gpu: Gpu, heads: Heads) -> AttentionTile:
    if not gpu.has_tensor_cores:
        return AttentionTile(rows=8 if heads.is_wide else 16, keys=16, stages=1)
    if heads.is_latent and heads.is_wide:
        rows = 32 if heads.group > 16 else 16
        return AttentionTile(rows=rows, keys=_latent_keys(gpu, heads, rows))
    if heads.is_wide:
        return AttentionTile(rows=16, keys=32 if heads.is_fp8 else 16)
    # Two tiles of keys and values are in shared memory, and a processor should hold two programs or more.
    keys = 64 if heads.key_dim <= 128 else 32
    is_small = heads.key_dim <= 64 or heads.is_fp8
    return AttentionTile(rows=16, keys=keys if is_small or _has_room(gpu) else keys // 2, warps=4)


def long_tile(gpu: Gpu, heads: Heads) -> AttentionTile:
    if not gpu.has_tensor_cores:
        return short_tile(gpu, heads)
    if heads.is_wide:
        # Hopper's wgmma needs 64 rows. With 512 columns, that leaves no registers for widening fp8.
        takes_wgmma = gpu.capability == 90 and not (heads.is_fp8 and heads.value_dim > 256)
        rows = 64 if takes_wgmma else 32
        return AttentionTile(rows=rows, keys=_latent_keys(gpu, heads, rows) if heads.is_latent else 16)
    keys_in_registers = gpu.capability not in (90, 100)  # where larger tiles would spill
    if heads.key_dim > 128:
        return AttentionTile(rows=64, keys=16 if keys_in_registers else 32)
    return AttentionTile(rows=64 if keys_in_registers and heads.key_dim > 64 else 128, keys=64)


def _latent_keys(gpu: Gpu, heads: Heads, rows: int) -> int:
    """DeepSeek's queries and two tiles of 32 latents take 110 KB."""
    return 32 if rows == 16 or heads.key_dim <= 320 or _has_room(gpu) else 16


def _has_room(gpu: Gpu) -> bool:
    """A100, Hopper and B200 have 163 KB of shared memory or more. The others have 99."""
    return gpu.shared_bytes > 128 * 1024
