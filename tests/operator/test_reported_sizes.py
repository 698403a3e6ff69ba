"""The sizes that the inspection gives the operator for a pod's requests."""

import json

from quantserve.options import EngineOptions
from quantserve.plan import make_plan
from quantserve.plan.report import short_report
from tests.support.fixtures import TINY


def test_inspect_reports_the_kv_cache_that_a_cpu_rank_takes():
    config = json.loads((TINY / "base/config.json").read_text())
    plan = make_plan(EngineOptions(model=str(TINY / "base"), device="cpu", dtype="float32", max_num_seqs=2))
    head_size = config["hidden_size"] // config["num_attention_heads"]
    token_bytes = 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * head_size * 4
    report = json.loads(short_report(plan, None, None))
    assert (report["cache_bytes"], report["download_bytes"]) == (2 * config["max_position_embeddings"] * token_bytes, 0)
