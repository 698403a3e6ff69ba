import json
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from quantserve.cli.main import main
from tests.support import real_sizes
from tests.support.checkpoints import editing_tensors, random_llama, write_checkpoint
from tests.support.encoders import bnb_nf4
from tests.support.pooling import save_encoder

TINY = Path(__file__).parents[1] / "fixtures/tiny"
WITHOUT_TORCH = """
import atexit, sys
sys.modules["torch"] = None
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], file=sys.stderr))
from quantserve.cli.main import main
main()
"""


@pytest.fixture
def inspect(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["quantserve", "inspect", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        output = capsys.readouterr().out
        return stopped.value.code, json.loads(output) if "--json" in arguments else output

    return run


@pytest.fixture(scope="module")
def seventy_b(tmp_path_factory):
    return real_sizes.llama_3_70b_gptq(tmp_path_factory.mktemp("70b"))


def test_json(inspect):
    code, report = inspect("--model", f"{TINY}/gptq-4bit", "--json", "-tp", 2, "-pp", 2, "--port", 1)
    assert (code, report["ok"], report["problems"]) == (0, True, [])
    assert [warning["code"] for warning in report["warnings"]] == ["no_tokenizer"]
    assert list(report["formats"].values()) == [14, 2]
    assert (report["plan"]["tensor"], report["plan"]["pipeline"]) == (2, 2)
    assert [rank["layers"] for rank in report["plan"]["ranks"]] == [[0], [0], [1], [1]]
    assert {rank["kv_bytes_per_token"] for rank in report["plan"]["ranks"]} == {2 * 32 * 2}


def test_an_embedder_needs_no_chat_template(inspect, tmp_path):
    code, text = inspect(save_encoder(tmp_path))
    assert code == 0 and "no_chat_template" not in text


def test_tables_show_each_modules_format(inspect, tmp_path):
    write_checkpoint(tmp_path, random_llama(), bnb_nf4(double=False), per_module={r"1\.mlp\.up_proj": None})
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    code, text = inspect(tmp_path, "--device-memory", "2Gi")
    rows = [line.split() for line in text.splitlines() if "up_proj" in line]
    assert code == 0 and "LlamaForCausalLM" in text and "It fits in 2.0 GiB" in text
    assert [(row[1], row[-1]) for row in rows] == [("0", "4.51"), ("1", "16.00")]
    assert "no_chat_template" not in text


def test_problems_exit_with_1_and_fit_a_termination_message(inspect, tmp_path, monkeypatch):
    write_checkpoint(tmp_path, random_llama())
    with editing_tensors(tmp_path) as tensors:
        tensors |= {f"stray_[é]{number}": torch.ones(1) for number in range(40)}
    monkeypatch.setenv("QUANTSERVE_TERMINATION_LOG", str(tmp_path / "log"))
    code, text = inspect(tmp_path)
    assert code == 1 and all(f"stray_[é]{number}," in text for number in range(40))
    summary = (tmp_path / "log").read_bytes()
    assert len(summary) < 4096
    assert json.loads(summary)["problems"][0]["code"] == "unexpected_tensor"


def test_a_missing_model_is_json_too(inspect, tmp_path):
    code, report = inspect(tmp_path / "absent", "--json", "--device-memory", "80Gi")
    assert (code, report["ok"], report["problems"][0]["code"]) == (1, False, "model_not_found")


def test_the_smallest_layout_fits_and_none_smaller_does(inspect, seventy_b):
    flags = seventy_b, "--json", "--device-memory", "16Gi", "--max-model-len", 8192
    code, report = inspect(*flags)
    assert (code, [problem["code"] for problem in report["problems"]]) == (1, ["does_not_fit"])
    tensor, pipeline = report["fit"]["smallest_layout"].values()
    assert tensor * pipeline == 4  # 37 GiB of weights and 2.5 of cache, in 14.4 a device less 2 to work in
    code, report = inspect(*flags, "-tp", tensor, "-pp", pipeline)
    fullest = report["plan"]["ranks"][0]
    assert code == 0
    assert (
        8192 <= report["fit"]["cache_tokens"] < (14.4 * 2**30 - fullest["weight_bytes"]) / fullest["kv_bytes_per_token"]
    )
    assert inspect(*flags, "-tp", 2)[0] == inspect(*flags, "-pp", 2)[0] == 1
    assert inspect(*flags, "--devices-per-node", 2)[1]["fit"]["smallest_layout"] == {"tensor": 2, "pipeline": 2}


@pytest.mark.parametrize(("memory", "downloads"), [("80Gi", True), ("16Gi", True), ("1Gi", False)])
def test_only_what_can_fit_is_downloaded(inspect, seventy_b, monkeypatch, memory, downloads):
    asked = []
    monkeypatch.setattr("quantserve.cli.inspect.fetch_weights", asked.append)
    inspect(seventy_b, "--json", "--download", "--device-memory", memory)
    assert bool(asked) == downloads


@pytest.mark.parametrize(("memory", "flags"), [("1Gi", []), ("4Gi", ["--kv-cache-memory-bytes", "3Gi"])])
def test_what_serve_sets_aside_on_a_gpu_counts(inspect, memory, flags):
    flags = f"{TINY}/base", "--json", "--device-memory", memory, *flags
    assert (inspect(*flags, "--device", "cpu")[0], inspect(*flags)[0]) == (0, 1)


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_70b_takes_no_torch_two_seconds_and_200_mb(seventy_b):
    command = [sys.executable, "-c", WITHOUT_TORCH, "inspect", seventy_b, "-tp", "8", "--device-memory", "24Gi"]
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before < 2
    assert int(done.stderr) * 1024 < 200e6


def test_the_generation_config_is_checked_unless_the_defaults_come_from_elsewhere(inspect, tmp_path):
    folder = shutil.copytree(TINY / "base", tmp_path / "model")
    (folder / "generation_config.json").write_text('{"bad_words_ids": [[3]]}')
    code, report = inspect(folder, "--json")
    assert code == 1 and "bad_words_ids" in report["problems"][0]["message"]
    assert inspect(folder, "--json", "--generation-config", "vllm")[0] == 0
