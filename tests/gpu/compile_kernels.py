"""Compile every kernel for every supported chip, with no GPU, and inspect the result.

    python -m tests.gpu.compile_kernels [--verbose] [--only experts] [75 80 ...]

The backend's own ops run on the meta device with launches turned into compilations, so what is
built here is what a GPU would build.
"""

import argparse
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, product
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from quantserve_kernels.activations import Activation, ClampedSwiglu
from quantserve_kernels.cuda import TritonOps, block_fp8, grouped, matmul, nvfp4, vendor
from quantserve_kernels.cuda.gpu import INTERPRETED, Gpu
from quantserve_kernels.cuda.packing import kernel_input, pack
from quantserve_kernels.penalties import PenalizedRows
from quantserve_kernels.sampling import SamplingRows
from tests.support.gpu_inputs import (
    BLOCK_SCHEMES,
    PAGE,
    ROUTERS,
    SCHEMES,
    make_batch,
    random_fp8_blocks,
    random_matrix,
    random_nvfp4,
    random_weight,
    whole_members,
)
from tests.support.low_rank import random_low_rank

SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # the CUDA guide's limits for a block
_FIRST_CHIPS = {"_round_steps": 89, "_multiply_fp8": 89, "_split_rows": 100, "_write_twice": 100}
_MMA_AND_WGMMA = (86, 90)  # the two layouts of codes
META = torch.device("meta")
_TENSOR_CORES = r"mma\.sync|wgmma\.mma_async|tcgen05\.mma"
_MATMULS = ("_multiply", "_multiply_grouped")


@dataclass(frozen=True)
class Compiler(Gpu):
    built: dict = field(default_factory=dict)

    def launch(self, kernel, grid, *args, **constants):
        target = GPUTarget("cuda", self.capability, 32)
        driver = SimpleNamespace(
            get_current_device=lambda: self.capability,  # Triton keeps a cache for each device
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )
        triton.runtime.driver.set_active(driver)
        binary = kernel.warmup(*args, grid=grid, **constants)
        fixed = [value for value in args if isinstance(value, str)] + [f"{k}={v}" for k, v in constants.items()]
        self.built[binary.hash] = f"{binary.name} {' '.join(fixed)}", binary


def usual_dtype(capability):
    return torch.bfloat16 if capability >= 80 else torch.float16


def run_products(ops):
    x, out, bias = ops.empty(40, 1024), ops.empty(40, 1024), ops.empty(1, 1024, torch.float32)[0]
    for scheme in SCHEMES.values():
        weight = pack(ops.gpu, random_weight(scheme, 1024, 1024), ops.dtype)
        for tile in matmul.tiles(ops.gpu, weight.form):
            ops.methods.fused(tile, 2).run(x, weight, bias, out)
        is_head = scheme in (SCHEMES["w8a8"], SCHEMES["int4"]) and ops.dtype == usual_dtype(ops.gpu.capability)
        if is_head:  # which gives float32
            for tile in matmul.tiles(ops.gpu, weight.form):
                ops.methods.fused(tile, 2).run(x, weight, None, ops.empty(40, 1024, torch.float32))
        vendor.dequantized(ops.gpu, x, weight, bias, out)
        if vendor.takes_8_bit_activations(ops.gpu, weight):
            vendor.eight_bit(ops.gpu, x, weight, bias, ops.empty(40, 2048)[:, :1024])
    if ops.gpu.capability == 100:  # see the note on 5-bit codes in decode.weight_tile
        five_bits = ops.pack(random_weight(BLOCK_SCHEMES["q5_0"], 1024, 1024))
        ops.methods.fused(matmul.tiles(ops.gpu, five_bits.form)[0], 2).run(x, five_bits, bias, out)
    kernel_input(ops.gpu, ops.empty(40, 1001), weight)
    kernel_input(ops.gpu, x, replace(weight, source=ops.gpu.empty(1024, dtype=torch.int32)))


def run_low_precision(ops):
    x, out, bias = ops.empty(40, 1024), ops.empty(40, 1024), ops.empty(1, 1024, torch.float32)[0]
    for module, weight in (block_fp8, random_fp8_blocks(1024, 1024)), (nvfp4, random_nvfp4(1024, 1024)):
        if module.suits(ops.gpu, packed := ops.pack(weight)):
            module.multiply(ops.gpu, x, packed, bias, out)


def run_experts(ops):
    x, logits = ops.empty(40, 1024), ops.empty(40, 513, torch.float32)
    for experts, routing in ROUTERS.values():
        choices = ops.route(logits[:, :experts], routing, logits[0] if routing.groups > 1 else None, None)
    ops.route(logits[:, :experts], routing, None, None, logits[0])
    ops.group_choices(ops.empty(4096, 10, torch.int32), 512, ops.gpu.empty(512, dtype=torch.int64))
    grouping, out = ops.group_choices(choices.experts, 512), ops.empty(400, 256)
    ops.combine(out, choices, range(512))
    ops.combine(out, choices, range(512), x[:, :256], logits[:, 512:])
    for scheme in *SCHEMES.values(), None:
        weight = random_matrix(scheme, 256, 1024)
        (bank,) = ops.pack_group(chain(whole_members([weight]), whole_members([weight], 511)), (256, 1024)).banks
        for tile in grouped.tiles(ops.gpu, bank.form):
            grouped.multiply(ops.gpu, x, bank, grouping, out, tile, 2, ops.methods.arrivals)
    reordered = replace(bank, sources=ops.gpu.empty(2, 1024, dtype=torch.int32))
    grouped.multiply(ops.gpu, x, reordered, grouping, out, tile, 1, ops.methods.arrivals)


def run_blocks(ops, every_tile=False):
    """GGUF's forms. They are many, so as a rule only the tile that is shortest of registers and shared memory."""
    x, out, bias = ops.empty(40, 1024), ops.empty(40, 1024), ops.empty(1, 1024, torch.float32)[0]
    grouping, first_tile = ops.group_choices(ops.empty(40, 1, torch.int32), 512), 0 if every_tile else -1
    every_form = every_tile or ops.gpu.capability in _MMA_AND_WGMMA
    for name in BLOCK_SCHEMES if every_form else ("q5_k", "q6_k"):  # which between them have offsets and high bits
        weight = random_weight(BLOCK_SCHEMES[name], 1024, 1024)
        packed = ops.pack(weight)
        for tile in matmul.tiles(ops.gpu, packed.form)[first_tile:]:
            ops.methods.fused(tile, 2).run(x, packed, bias, out)
        if every_tile or name == "q6_k":
            vendor.dequantized(ops.gpu, x, packed, bias, out)
            ops.embed_packed(grouping.pairs, packed, 0)
        if every_tile or (every_form and name in ("q4_k", "q6_k")):
            (bank,) = ops.pack_group(chain(whole_members([weight]), whole_members([weight], 511)), weight.shape).banks
            for tile in grouped.tiles(ops.gpu, bank.form)[first_tile:]:
                grouped.multiply(ops.gpu, x, bank, grouping, out, tile, 2, ops.methods.arrivals)


def run_attention(ops):
    batch = make_batch([(39, 39), (1, 2000)], META)
    for dim, fp8_scales in (64, None), (128, None), (256, None), (128, (1.0, 1.0)), (256, (1.0, 1.0)):
        cache, q = ops.new_cache(4, PAGE, 2, dim, fp8_scales), ops.empty(40, 8 * dim).view(40, 8, dim)
        ops.attention(q, cache, batch, 1.0)
        if dim == 128:
            ops.rope_and_cache(q, q[:, :2], q[:, :2], ops.empty(40, dim, torch.float32), cache, batch)
            ops.rope_and_cache(q, q[:, :2], q[:, :2], None, cache, batch)


def run_other_heads(ops):
    """Those of gpt-oss, Phi-3 and Gemma 4."""
    batch = make_batch([(39, 39), (1, 2000)], META)
    for dim, fp8_scales in (64, None), (96, None), (512, None), (512, (1.0, 1.0)):
        cache, q = ops.new_cache(4, PAGE, 2, dim, fp8_scales), ops.empty(40, 16 * dim).view(40, 16, dim)
        ops.attention(q, cache, batch, 1.0, sinks=ops.empty(1, 16, torch.float32)[0] if dim == 64 else None)
        if dim > 64:
            ops.rope_and_cache(q, q[:, :2], q[:, :2], ops.empty(40, dim, torch.float32), cache, batch)


def run_latent_attention(ops):
    """DeepSeek's on one rank and on eight, and Mistral 4's."""
    batch = make_batch([(39, 39), (1, 2000)], META)
    for (heads, width), fp8_scale in product([(128, 576), (16, 576), (32, 320)], [None, 1.0]):
        cache = ops.new_latent_cache(4, PAGE, width, width - 64, fp8_scale)
        q = ops.empty(40, heads * width).view(40, heads, width)
        ops.cache_latent(q[:, 0], cache, batch)
        ops.latent_attention(q, cache, batch, 1.0)
    for adjacent in False, True:
        ops.rotate(q[..., -64:], ops.empty(40, 64, torch.float32), q[..., -64:], adjacent=adjacent)


def run_mamba(ops):
    floats = partial(ops.gpu.empty, dtype=torch.float32)
    batch, each_head = make_batch([(39, 39), (1, 2000)], META), floats(128)
    for state_size, head_dim in (128, 64), (128, 80), (256, 64):
        xbc, states = ops.empty(40, 128 * head_dim + 16 * state_size), floats(2, 128, state_size, head_dim)
        ops.selective_scan(xbc, ops.empty(40, 128), each_head, each_head, each_head, states, batch)
    channels = xbc.shape[1]
    ops.causal_conv(xbc, floats(channels, 4), floats(2, 3, channels), batch, floats(channels))


def run_adapters(ops):
    layer, _ = random_low_rank(ops, 16, [16, 16, 16])
    x, slots = ops.empty(40, 4096), ops.gpu.empty(40, dtype=torch.int32)
    for out in ops.empty(40, 6144), ops.empty(40, 6144, torch.float32):  # a head's is float32
        ops.add_low_rank(x, out, layer, slots)
    ops.look_up_low_rank(slots, x, layer, slots)


def run_sampling(ops):
    logits, counts = ops.empty(40, 151936, torch.float32), ops.empty(40, 151936, torch.int32)
    floats, ints = logits[0, :40], counts[0, :40]
    penalties = dict.fromkeys(["repetition", "presence", "frequency"], floats)
    ops.penalize(logits, counts, PenalizedRows(rows=ints, request_indexes=ints, new_tokens=ints, **penalties))
    ops.forbid(logits, ints, ops.empty(40, 151936 // 8, torch.uint8))
    ops.noise_keys(counts[:4, :40])
    ops.sample(logits, None)
    for truncates in False, True:
        ops.sample(logits, SamplingRows(floats, ints, floats, floats, ints.long(), truncates))


def run_the_rest(ops):
    floats = partial(ops.gpu.empty, dtype=torch.float32)
    x, batch = ops.empty(40, 8192), make_batch([(39, 39), (1, 2000)], META)
    ops.embed(batch.slots, x, 0)
    ops.embed(batch.slots, ops.empty(40, 8192, torch.int8), 0, floats(40))
    ops.add_rms_norm(x, x, floats(8192), 1e-6)
    ops.layer_norm_of_sum(x, x, floats(8192), floats(8192), 1e-6)
    ops.rms_norm(x.view(40, 64, 128), floats(128), 1e-6)
    ops.rms_norm(x.view(40, 8, 1024), floats(8, 1024), 1e-6)
    ops.rms_norm(x[:, :2816], floats(2816), 1e-6, floats(40, 2816))
    for activation in *Activation, ClampedSwiglu(alpha=1.702, limit=7):
        ops.activate(activation, x, x)
    ops.activate(Activation.GELU, x)
    ops.hadamard(x, 8192)
    ops.gated_delta(x, x[:, :32], x[:, :32], floats(32), floats(32), floats(2, 32, 128, 128), batch)
    ops.causal_conv(x, floats(8192, 4), floats(2, 3, 8192), batch)


def resources(binary):
    """Registers, and bytes of stack, which is where spills go."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return tuple(map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()))


def main_loop(ptx):
    """The shortest loop that uses the tensor cores."""
    labels = {found[1]: found.start() for found in re.finditer(r"^(\$\w+):", ptx, re.MULTILINE)}
    loops = [ptx[labels[jump[1]] : jump.start()] for jump in re.finditer(r"\bbra(?:\.uni)?\s+(\$\w+);", ptx)]
    return min((loop for loop in loops if re.search(_TENSOR_CORES, loop)), key=len, default="")


def overlaps_loads(ir):
    """Whether the loop with the products loads only asynchronously, and leaves a whole turn's copies in flight."""
    loops = [found[0] for found in re.finditer(r"^( +)%.* scf\.for .*\n(?:\1 .*\n)+", ir, re.MULTILINE)]
    (loop,) = [loop for loop in loops if re.search(r"tt\.dot |warp_group_dot |tc_gen5_mma ", loop)]
    left_in_flight = [int(count) for count in re.findall(r"async_wait .*num = (\d+)", loop)]
    return "tt.load" not in loop and min(left_in_flight, default=-1) >= loop.count("async_commit_group")


def faults(name, binary, spilled, gpu):
    if binary.metadata.shared > gpu.shared_bytes:
        yield f"needs {binary.metadata.shared} bytes of shared memory"
    if not gpu.has_tensor_cores:
        return
    if spilled:
        yield f"spills {spilled} bytes"
    if binary.name not in (*_MATMULS, "_attend", "_multiply_fp8"):
        return
    loop, ir = main_loop(binary.asm["ptx"]), binary.asm["ttgir"]
    if not loop:
        yield "has no tensor-core instruction in a loop"
    if not re.search(r"cp\.async\.cg.*, 0x10\b", loop):
        yield "has no 128-bit load in its loop"
    if binary.name == "_multiply_fp8" and not re.search(r"mma\S*(e4m3\.e4m3|f8f6f4)", loop):
        yield "does not use the FP8 tensor cores"
    if binary.name == "_attend" and not overlaps_loads(ir):
        yield "waits for its loads instead of overlapping them with its products"
    if binary.name in _MATMULS and "unquantized" not in name:
        if not re.search(r"async_copy_global_to_local .*contiguity = 4 .*x(16|32)x!tt.ptr<i32>", ir):
            yield "does not prefetch its codes 128 bits at a time"
        if gpu.capability != 100 and re.search(r"st\.shared|stmatrix|shfl", loop):  # tcgen05 reads no registers
            yield "passes decoded weights between threads"
        if re.search(r"wgmma\.wait_group\S* [1-9]", loop):
            yield "leaves a dot running while its registers may be overwritten: see numerics.settled"


def check(job):
    """Lines of (the kernel and its chip, whether it is a fault, text)."""
    capability, dtype, run = job
    gpu = Compiler(META, f"sm_{capability}", capability, 100, SHARED_KIB[capability] * 1024)
    run(TritonOps(META, dtype, gpu))
    lines = []
    for name, binary in gpu.built.values():
        registers, spilled = resources(binary)
        found = ", ".join(faults(name, binary, spilled, gpu))
        usage = f"{registers} registers, {binary.metadata.shared} bytes shared"
        lines.append(((binary.name, capability), bool(found), f"{gpu.name} {dtype} {name}: {found or usage}"))
    return lines


def jobs_for(run, capabilities):
    """Every chip gets every kernel. To save time, further sizes and forms take one type."""
    takes_both_types = run in (run_products, run_experts, run_attention, run_adapters, run_the_rest)
    for capability in capabilities or SHARED_KIB:
        job = partial(run, every_tile=True) if run is run_blocks and capabilities else run
        yield capability, usual_dtype(capability), job
        if takes_both_types and usual_dtype(capability) != torch.float16:
            yield capability, torch.float16, job


def never_compiled(built):
    """The kernels that the sources launch, and that some chip was not given."""
    sources = "".join(path.read_text() for path in Path(matmul.__file__).parent.glob("*.py"))
    launched = set(re.findall(r"gpu\.launch\(\s*(_\w+),", sources))
    wanted = {(name, chip) for name in launched for chip in SHARED_KIB if chip >= _FIRST_CHIPS.get(name, 0)}
    return sorted(wanted - built)


def main():
    runs = {
        "products": run_products,
        "low-precision": run_low_precision,
        "experts": run_experts,
        "blocks": run_blocks,
        "attention": run_attention,
        "heads": run_other_heads,
        "latent": run_latent_attention,
        "mamba": run_mamba,
        "adapters": run_adapters,
        "sampling": run_sampling,
        "rest": run_the_rest,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("capabilities", nargs="*", type=int)
    parser.add_argument("--verbose", action="store_true", help="print each kernel's registers and shared memory")
    parser.add_argument("--only", choices=runs, action="append", help="compile only these kernels")
    options = parser.parse_args()
    if INTERPRETED:
        parser.error("unset TRITON_INTERPRET")
    chosen = [runs[name] for name in options.only] if options.only else runs.values()
    jobs = [job for run in chosen for job in jobs_for(run, options.capabilities)]
    verdicts, built = [], set()
    os.environ["TRITON_DISABLE_LINE_INFO"] = "1"  # for speed
    with multiprocessing.get_context("spawn").Pool(min(len(os.sched_getaffinity(0)), 8)) as pool:
        for lines in pool.imap_unordered(check, jobs):
            for kernel, is_fault, text in lines:
                built.add(kernel)
                verdicts.append(is_fault)
                if is_fault or options.verbose:
                    print("FAULT" if is_fault else "ok   ", text, flush=True)
    left_out = [] if options.only or options.capabilities else never_compiled(built)
    for name, capability in left_out:
        print(f"FAULT sm_{capability} {name}: is never compiled")
    print(f"Compiled {len(verdicts)} kernels with Triton {triton.__version__}; {sum(verdicts)} have faults.")
    sys.exit(any(verdicts) or bool(left_out))


if __name__ == "__main__":
    main()
