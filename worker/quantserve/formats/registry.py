"""The table of formats."""

from quantserve.formats import autoround, awq, bitsandbytes, compressed_tensors, fp8, gguf, gptq, meta, modelopt, mxfp4

# A module belongs to the first format that describes it, so the more particular come first.
FORMATS = (
    gguf.FORMAT,
    meta.FORMAT,
    mxfp4.FORMAT,
    bitsandbytes.FORMAT,
    autoround.FORMAT,
    awq.FORMAT,
    gptq.FORMAT,
    compressed_tensors.FORMAT,
    modelopt.FORMAT,
    fp8.FORMAT,
)
