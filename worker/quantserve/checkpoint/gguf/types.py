"""ggml's tensor types. Each stores a row as blocks of a fixed number of weights."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class BlockType:
    name: str
    id: int
    block_size: int  # weights
    block_bytes: int
    # What a block decodes to. `bits` is 0 for plain numbers, and for types that are not decoded.
    bits: int = 0
    group_size: int = 0
    has_offsets: bool = False

    @property
    def is_float(self) -> bool:
        """If so, `name` is also safetensors' name for it."""
        return self.name in ("F32", "F16", "BF16")

    @property
    def is_served(self) -> bool:
        return self.is_float or self.bits > 0

    @property
    def stored_bits(self) -> float:
        """For each weight, in the file."""
        return 8 * self.block_bytes / self.block_size

    @property
    def resident_bits(self) -> float:
        """For each weight, once a kernel has packed it with scales and offsets of 16 bits."""
        if self.bits == 0:
            return self.stored_bits
        group_bits = 32 if self.has_offsets else 16
        return self.bits + group_bits / self.group_size

    def row_bytes(self, columns: int) -> int:
        return columns // self.block_size * self.block_bytes

    def __str__(self) -> str:
        return self.name


_TYPES = (
    BlockType("F32", 0, 1, 4),
    BlockType("F16", 1, 1, 2),
    BlockType("BF16", 30, 1, 2),
    BlockType("Q4_0", 2, 32, 18, bits=4, group_size=32),
    BlockType("Q4_1", 3, 32, 20, bits=4, group_size=32, has_offsets=True),
    BlockType("Q5_0", 6, 32, 22, bits=5, group_size=32),
    BlockType("Q5_1", 7, 32, 24, bits=5, group_size=32, has_offsets=True),
    BlockType("Q8_0", 8, 32, 34, bits=8, group_size=32),
    BlockType("Q2_K", 10, 256, 84, bits=4, group_size=16, has_offsets=True),
    BlockType("Q3_K", 11, 256, 110, bits=4, group_size=16),
    BlockType("Q4_K", 12, 256, 144, bits=4, group_size=32, has_offsets=True),
    BlockType("Q5_K", 13, 256, 176, bits=5, group_size=32, has_offsets=True),
    BlockType("Q6_K", 14, 256, 210, bits=6, group_size=16),
    BlockType("IQ4_NL", 20, 32, 18, bits=4, group_size=32),
    BlockType("IQ4_XS", 23, 256, 136, bits=4, group_size=32),
    BlockType("MXFP4", 39, 32, 17, bits=4, group_size=32),
    BlockType("NVFP4", 40, 64, 36, bits=4, group_size=16),
    BlockType("TQ1_0", 34, 256, 54, bits=4, group_size=256),
    BlockType("TQ2_0", 35, 256, 66, bits=4, group_size=256),
    BlockType("IQ1_S", 19, 256, 50, bits=4, group_size=32),
    BlockType("IQ1_M", 29, 256, 56, bits=4, group_size=16),
    BlockType("IQ2_XXS", 16, 256, 66, bits=4, group_size=32),
    BlockType("IQ2_XS", 17, 256, 74, bits=4, group_size=16),
    BlockType("IQ2_S", 22, 256, 82, bits=4, group_size=16),
    BlockType("IQ3_XXS", 18, 256, 98, bits=4, group_size=32),
    BlockType("IQ3_S", 21, 256, 110, bits=4, group_size=32),
    BlockType("Q1_0", 41, 128, 18, bits=4, group_size=128),
    BlockType("Q2_0", 42, 64, 18, bits=4, group_size=64),
    # llama.cpp keeps activations in these two, and no weights.
    BlockType("Q8_1", 9, 32, 36),
    BlockType("Q8_K", 15, 256, 292),
    BlockType("I8", 24, 1, 1),
    BlockType("I16", 25, 1, 2),
    BlockType("I32", 26, 1, 4),
    BlockType("I64", 27, 1, 8),
    BlockType("F64", 28, 1, 8),
)
BLOCK_TYPES = {block_type.name: block_type for block_type in _TYPES}
BLOCK_TYPES_BY_ID = {block_type.id: block_type for block_type in _TYPES}

# ggml once had these, and no longer reads them.
REMOVED_TYPES = {
    4: "Q4_2",
    5: "Q4_3",
    31: "Q4_0_4_4",
    32: "Q4_0_4_8",
    33: "Q4_0_8_8",
    36: "IQ4_NL_4_4",
    37: "IQ4_NL_4_8",
    38: "IQ4_NL_8_8",
}
USE_ANOTHER_TYPE = "Use another quantization of the model, such as Q4_K_M or Q8_0."
