"""What a large mixture of experts costs before it serves; print JSON.

    python -m benchmarks.experts [inspect] [loading]

inspect  CPU seconds and peak memory of `quantserve inspect`, for Qwen3-235B in GPTQ cut to more and more layers
loading  peak memory of loading two of its layers, and the real Granite, beyond the weights

Qwen3's checkpoints are sparse files, which take no disk space. Each figure comes from a new process.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.checkpoints import write_sparse

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CONFIG = {
    "model_type": "qwen3_moe",
    "hidden_size": 4096,
    "moe_intermediate_size": 1536,
    "num_experts": 128,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
}
USAGE = """
import atexit, json, resource, sys
def peak_mb():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) // 1024
"""
INSPECT = """
atexit.register(lambda: print(json.dumps({
    "cpu_seconds": round(sum(resource.getrusage(resource.RUSAGE_SELF)[:2]), 1), "peak_mb": peak_mb()})))
from quantserve.cli.main import main
sys.argv = ["quantserve", "inspect", sys.argv[1], "-tp", "8", "--device-memory", "24Gi"]
main()
"""
LOAD = """
from quantserve import Engine
from quantserve.options import make_options
from quantserve.plan import make_plan
options = {"quantization": sys.argv[2] or None, "device": "cpu", "max_model_len": 64, "max_num_seqs": 1}
Engine(sys.argv[1], **options, verify=False).close()
plan = make_plan(make_options(sys.argv[1], **options))
weights, layer = plan.ranks[0].weight_bytes >> 20, plan.model.layers[0].weight_bytes >> 20
print(json.dumps({"weights_mb": weights, "layer_mb": layer, "beyond_weights_mb": peak_mb() - weights}))
"""


def shapes(layers: int) -> dict[str, tuple[int, ...]]:
    hidden, width, vocabulary = 4096, 1536, 151936
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (8192, hidden),
        "self_attn.k_proj": (512, hidden),
        "self_attn.v_proj": (512, hidden),
        "self_attn.o_proj": (hidden, 8192),
        "self_attn.q_norm": (128,),
        "self_attn.k_norm": (128,),
        "mlp.gate": (128, hidden),
    }
    for expert in range(128):
        layer[f"mlp.experts.{expert}.gate_proj"] = layer[f"mlp.experts.{expert}.up_proj"] = (width, hidden)
        layer[f"mlp.experts.{expert}.down_proj"] = (hidden, width)
    modules = {f"model.layers.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    modules |= {"model.embed_tokens": (vocabulary, hidden), "lm_head": (vocabulary, hidden), "model.norm": (hidden,)}
    return {f"{module}.weight": shape for module, shape in modules.items()}


def measure(program: str, model: str, *arguments: str) -> dict[str, float]:
    command = [sys.executable, "-c", USAGE + program, model, *arguments]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return dict(json.loads(output.splitlines()[-1]))


def measure_sparse(program: str, layers: int, format: str | None, *arguments: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_sparse(folder, CONFIG | {"num_hidden_layers": layers}, shapes(layers), format, shards=layers)
        tensors = len(json.loads(Path(folder, "model.safetensors.index.json").read_text())["weight_map"])
        found = measure(program, folder, *arguments)
    print(json.dumps({"format": format or arguments[0], "tensors": tensors} | found), flush=True)


if __name__ == "__main__":
    wanted = sys.argv[1:] or ["inspect", "loading"]
    if "inspect" in wanted:
        for layers in (16, 33, 65, 94):
            measure_sparse(INSPECT, layers, "gptq")
    if "loading" in wanted:
        print(json.dumps({"model": GRANITE} | measure(LOAD, GRANITE, "int4")), flush=True)
        measure_sparse(LOAD, 2, "ct-w4a16", "")
        measure_sparse(LOAD, 2, None, "int4")
