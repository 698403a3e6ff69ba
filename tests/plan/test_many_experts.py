"""What it costs to plan and load a checkpoint that has tensors for each of many experts."""

import platform
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from quantserve.plan.report import full_report
from tests.support.checkpoints import editing_json
from tests.support.real_experts import MODELS
from tests.support.threaded_ranks import plan_for

QWEN = MODELS["Qwen3-30B-A3B"]
LOAD = """
import sys, torch
from quantserve.collectives import Group
from quantserve.options import EngineOptions
from quantserve.plan import make_plan
from quantserve.plan.load import load_model
from quantserve_kernels.cpu import NativeOps

def show(field):
    print(open("/proc/self/status").read().split(field)[1].split()[0])

plan, ops = make_plan(EngineOptions(model=sys.argv[1], max_model_len=16)), NativeOps(torch.float16, 1)
show("VmRSS:")
model = load_model(plan, 0, ops, Group())
show("VmRSS:")
show("VmHWM:")
"""


def write_layers(folder, format, layers):
    """Returns the experts' modules."""
    replace(QWEN, text=QWEN.text | {"num_hidden_layers": layers, "num_experts": 64}).write(folder, format)
    return [module for module in plan_for(folder).weights if ".experts." in module]


def lines_to_inspect(folder):
    """Lines of Python that were run: unlike a time, the same on any machine."""
    lines = 0

    def count(*_):
        nonlocal lines
        lines += 1
        return count

    before = sys.gettrace()
    sys.settrace(count)
    try:
        assert full_report(plan_for(folder, 2), None)["problems"] == []
    finally:
        sys.settrace(before)
    return lines


def as_written(settings, modules):
    pass


def as_targets(settings, modules):
    [scheme] = settings["config_groups"].values()
    settings["config_groups"]["experts"] = scheme | {"targets": modules}


def as_skipped(settings, modules):
    settings["dynamic"] = {f"-:{module}.unused": {} for module in modules}


@pytest.mark.parametrize(
    ("format", "name_modules"), [("modelopt-nvfp4", as_written), ("ct-w4a16", as_targets), ("gptq", as_skipped)]
)
def test_inspecting_grows_linearly_even_if_the_settings_name_every_expert(tmp_path, format, name_modules):
    work = []
    for layers in (1, 3):
        folder = tmp_path / str(layers)
        modules = write_layers(folder, format, layers)
        with editing_json(folder) as config:
            name_modules(config["quantization_config"], modules)
        work.append(lines_to_inspect(folder))
    assert work[1] < 3.1 * work[0]


@pytest.mark.parametrize(("format", "key", "mark"), [("gptq", "dynamic", "+:"), ("ct-w4a16", "ignore", "re:")])
def test_more_patterns_than_python_caches_are_not_compiled_for_each_module(tmp_path, format, key, mark):
    write_layers(tmp_path, format, 1)
    patterns = {f"{mark}other\\.{index}": {} for index in range(2 * re._MAXCACHE)}
    with editing_json(tmp_path) as config:
        config["quantization_config"][key] = patterns if key == "dynamic" else list(patterns)
    compiled = []
    with pytest.MonkeyPatch.context() as patch:
        parse = re._parser.parse
        patch.setattr(re._parser, "parse", lambda pattern, *rest: compiled.append(pattern) or parse(pattern, *rest))
        assert plan_for(tmp_path).problems == []
    assert compiled.count(r"other\.0") == 1


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="measures glibc's heap, through /proc")
def test_loading_keeps_little_but_the_weights(tmp_path):
    """Each expert leaves a few small objects on the heap, between the large ones that reading it freed."""
    replace(QWEN, text=QWEN.text | {"num_hidden_layers": 2, "vocab_size": 512}).write(tmp_path, "ct-w4a16")
    spec = plan_for(tmp_path).model
    done = subprocess.run([sys.executable, "-c", LOAD, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    before, after, peak = (1024 * int(size) for size in done.stdout.split())
    assert spec.weight_bytes < after - before < 1.1 * spec.weight_bytes
    assert peak < spec.weight_bytes + spec.layers[0].weight_bytes + 600e6
