"""What it costs to plan and load a checkpoint that has tensors for each of many experts."""

import re
import sys
from dataclasses import replace

import pytest

from quantserve.plan.report import full_report
from tests.support.checkpoints import editing_json
from tests.support.real_experts import MODELS
from tests.support.threaded_ranks import plan_for

QWEN = MODELS["Qwen3-30B-A3B"]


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
