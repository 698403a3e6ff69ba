"""One of `make gpu-check`'s measuring jobs.

python -m benchmarks.gpu_measure machine | compile MODEL FORMAT | model MODEL FORMAT | products | experts
"""

import gc
import importlib
import logging
import platform
import sys
import traceback
from functools import partial

import torch
import triton

from benchmarks.gpu_experts import QWEN3_30B, TOY_EXPERTS, time_experts
from benchmarks.gpu_products import TORCH_INT4, time_layer
from benchmarks.gpu_results import BASELINE, Results
from quantserve.errors import OutOfMemory, QuantServeError
from quantserve.runner.device import claim_gpu
from quantserve_kernels.cuda.gpu import INTERPRETED, find_gpu
from quantserve_kernels.cuda.timing import seconds_each
from quantserve_kernels.ops import Unusable
from quantserve_kernels.out_of_memory import is_out_of_memory
from tests.support.gpu_inputs import SCHEMES
from tests.support.gpu_model import LLAMA_3_8B, TOY

_ROWS = (1,) if INTERPRETED else (1, 16, 32, 128, 2048)
_QUANTIZED = ["int4"] if INTERPRETED else ["int4", "nvfp4", "nf4", "fp8"]
_TOY_MEMORY = 12 * 2**30


class _Warnings(logging.Handler):
    """A dropped kernel fails nothing, so it is put in the report."""

    def emit(self, record):
        Results().add("warning", text=record.getMessage())


def machine(gpu):
    """The bandwidth is that of a copy, counting the bytes read and those written."""
    source = gpu.empty(2**16 if INTERPRETED else 2**30, dtype=torch.uint8).zero_()
    copy = partial(torch.empty_like(source).copy_, source)
    bandwidth = 2 * source.nbytes / seconds_each(gpu.device, [copy] * 8, 5)
    memory = _TOY_MEMORY if INTERPRETED else torch.cuda.get_device_properties(gpu.device).total_memory
    versions = f"torch {torch.__version__}, Triton {triton.__version__}, Python {platform.python_version()}"
    text = f"{gpu.name}, {memory / 2**30:.0f} GiB, which copies at {bandwidth / 1e9:.0f} GB/s; {versions}"
    if INTERPRETED:
        text += "\nToy sizes: these times mean nothing."
    Results().add("machine", text=text, memory=memory, bandwidth=bandwidth)
    for module in "quantserve.api.server", "quantserve.replica.backend.local", "llguidance":
        try:
            importlib.import_module(module)
        except Exception as error:  # protobuf and gRPC raise their own for a version that is too old
            why = f"Bring the wheels that benchmarks/gpu_wheels.txt lists. {error!r}"
            Results().add("job", name="importing the server", outcome="failed", why=why)
            break


def model(gpu, name, format, *, only_compile=False):
    from benchmarks import gpu_models  # the other jobs can do without what `Engine` imports

    if only_compile:
        gpu_models.compile_kernels(gpu.device, name, format)
        return
    try:
        for column, seconds, nbytes in gpu_models.time_model(gpu.device, name, format):
            Results().add_speed(f"{name} through the engine", format, column, seconds, nbytes)
    except OutOfMemory as error:
        fits = gpu_models.weight_bytes(name, format) < 0.85 * Results().of_kind("machine")[0]["memory"]
        if fits:
            raise
        Results().add("job", name=f"model {name} {format}", outcome="skipped", why=str(error))


def products(gpu):
    rivals = [TORCH_INT4] if gpu.has_bfloat16 else []
    measure = partial(time_layer, gpu.device, config=TOY if INTERPRETED else LLAMA_3_8B, row_counts=_ROWS)
    formats = dict.fromkeys([BASELINE, *_QUANTIZED, *rivals, *SCHEMES])
    table("One 8B layer's four matmuls; bf16 is cuBLAS", formats, measure)


def experts(gpu):
    measure = partial(time_experts, gpu.device, sizes=TOY_EXPERTS if INTERPRETED else QWEN3_30B, token_counts=_ROWS)
    table("One 30B-A3B layer's experts, checked against the reference", [BASELINE, *_QUANTIZED], measure)


def table(title, formats, measure):
    """`measure` gives the bytes and the seconds for each number of rows. One format's failure stops no other."""
    results = Results()
    for format in formats:
        try:
            for rows, nbytes, seconds in zip(_ROWS, *measure(format), strict=True):
                results.add_speed(title, format, f"{rows} rows", seconds, nbytes)
        except Exception as error:
            traceback.print_exc()
            outcome = "skipped" if is_out_of_memory(error) else "failed"
            results.add("job", name=f"{title}: {format}", outcome=outcome, why=repr(error))
        gc.collect()
        torch.cuda.empty_cache()


def main(job, *arguments):
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s", datefmt="%X")
    if job != "compile":
        logging.getLogger().addHandler(_Warnings(logging.WARNING))
    device = torch.device("cpu" if INTERPRETED else "cuda:0")
    try:
        if not INTERPRETED:
            claim_gpu(device)
        gpu = find_gpu(device)
    except (QuantServeError, Unusable) as error:
        cause = str(error).partition(" To run on the CPU")[0]
        sys.exit(f"This needs an NVIDIA GPU; `make test` and `make gpu-compile` do not. {cause}")
    jobs = {"machine": machine, "model": model, "products": products, "experts": experts}
    jobs["compile"] = partial(model, only_compile=True)
    jobs[job](gpu, *arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
