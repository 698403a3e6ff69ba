#!/usr/bin/env python3
"""Calibrate a model with llmcompressor's GPTQ: W4A16 in groups of 32, with its other defaults.

to_gptq.py MODEL OUT_DIR TOKEN_IDS.json
"""

import json
import sys
from pathlib import Path

from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

source, target, ids_file = sys.argv[1:]
ids = json.loads(Path(ids_file).read_text())
scheme = preset_name_to_scheme("W4A16", ["Linear"])
scheme.weights.group_size = 32
model = AutoModelForCausalLM.from_pretrained(source, dtype="bfloat16")
tokenizer = AutoTokenizer.from_pretrained(source)
oneshot(
    model=model,
    processor=tokenizer,
    dataset=Dataset.from_dict({"input_ids": ids, "attention_mask": [[1] * len(each) for each in ids]}),
    recipe=GPTQModifier(config_groups={"group_0": scheme}, ignore=["lm_head"]),
    num_calibration_samples=len(ids),
)
model.save_pretrained(target, save_compressed=True)
tokenizer.save_pretrained(target)
