"""The worked example in docs/architecture.md runs as it is written."""

import re
from pathlib import Path

import torch

from quantserve.checkpoint import open_checkpoint
from quantserve.formats import describe_weight, detect
from tests.support.checkpoints import save
from tests.support.weights import load_whole

PAGE = Path(__file__).parents[2] / "docs" / "architecture.md"


def test_the_example_format_decodes(tmp_path, monkeypatch):
    example = {}
    exec(re.search(r"```python\n(# formats/.*?)```", PAGE.read_text(), re.DOTALL)[1], example)
    monkeypatch.setattr(detect, "FORMATS", (*detect.FORMATS, example["FORMAT"]))
    codes = torch.arange(-128, 128, dtype=torch.int8).view(8, 32)
    scales = torch.linspace(0.5, 4, 8)
    save(tmp_path, {"quantization_config": {"quant_method": "rowwise"}}, {"m.weight": codes, "m.row_scale": scales})
    weight = describe_weight(open_checkpoint(str(tmp_path)), "m", (8, 32))
    assert torch.equal(load_whole(weight), codes * scales[:, None])
