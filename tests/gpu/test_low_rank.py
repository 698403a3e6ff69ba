import pytest
import torch

from quantserve import Engine
from tests.support.fixtures import TINY, mean_kl
from tests.support.gpu_checks import assert_near, strided
from tests.support.low_rank import check_look_up, random_low_rank


def test_each_row_takes_its_own_adapter(each_ops):
    ops, widths = each_ops, [130, 21, 37]
    layer, apply = random_low_rank(ops, 136, widths)
    slots = [1] * 12 + [2, -1, 3, 0, 4, 2, 1]
    x, out = strided(ops, len(slots), 136), strided(ops, len(slots), sum(widths))
    x[13] = torch.nan  # a row without an adapter must not reach its neighbours
    expected = torch.stack([apply(*row) for row in zip(slots, x, out, strict=True)])
    ops.add_low_rank(x, out, layer, torch.tensor(slots, dtype=torch.int32, device=ops.device))
    assert_near(out.cpu(), expected)


def test_look_up(ops):
    check_look_up(ops)


def test_adapters_through_the_engine(device, tmp_path):
    pytest.importorskip("peft", reason="a bare GPU machine has no PEFT to write the adapters")
    from tests.support import adapters

    model = adapters.dense_model(TINY / "gptq-4bit")
    kinds = ("embeddings", "replaced", "dora")
    folders = {name: adapters.save_adapter(tmp_path / name, model, **adapters.KINDS[name]) for name in kinds}
    small = {"max_num_seqs": 2, "max_model_len": 32, "max_num_batched_tokens": 32, "kv_cache_memory_bytes": 2**20}
    options = {"device": device.type, "kernels": "triton", "verify": False, "max_loras": 1, **small}
    ids = list(range(3, 13))
    with Engine(TINY / "gptq-4bit", lora_modules=folders, **options) as engine:
        for name, folder in folders.items():
            assert mean_kl(adapters.peft_logprobs(model, folder, ids), engine.score(ids, adapter=name)) <= 0.01, name
