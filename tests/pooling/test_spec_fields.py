"""The fields that only embedders and rerankers have change the serving path and the reference alike."""

from dataclasses import replace

import pytest
import torch

from quantserve.checkpoint import open_checkpoint
from quantserve.models.interface import PooledRows
from quantserve.models.reference import run_reference
from quantserve.plan.layout import lay_out
from tests.support.changed_specs import assert_differs, rewrite
from tests.support.pooling import FIELD_CHANGES, save_cross_encoder, save_decoder
from tests.support.threaded_ranks import ThreadedRanks, plan_for
from tests.support.tiny_models import edit_tensors

TOKENS = [0, 50, 17, 1, 99, 31, 8, 2]  # 1 pads, and so takes no position


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    folders = {
        "xlm-roberta": save_cross_encoder(tmp_path_factory.mktemp("encoder"), "xlm-roberta"),
        "qwen3": save_decoder(tmp_path_factory.mktemp("decoder")),
    }
    plans = {}
    for kind, folder in folders.items():
        plan = plan_for(folder, 2, 2, convert="classify")
        edit_tensors(folder, lambda held: held.update({f"other.{name}": -1.5 * held[name] for name in held}))
        edited = open_checkpoint(str(folder))
        plans[kind] = replace(plan_for(folder, 2, 2, convert="classify"), opened=edited, problems=plan.problems)
    return plans


def changed(model, field, change):
    class_name, name = field.split(".")
    return rewrite(model, class_name, lambda spec: replace(spec, **{name: change(getattr(spec, name))}))


@pytest.mark.parametrize(("kind", "field"), [(kind, field) for kind in FIELD_CHANGES for field in FIELD_CHANGES[kind]])
def test_a_field_changes_both_paths_alike(plans, kind, field):
    plan = plans[kind]
    model = changed(plan.model, field, FIELD_CHANGES[kind][field])
    ranks = ThreadedRanks(replace(plan, described=model, ranks=lay_out(model, 2, 2)))
    served = ranks.models[-1].pooler(ranks.hidden(TOKENS, [len(TOKENS)]), [PooledRows(0, len(TOKENS), 0)])
    assert_differs(served, run_reference(plan.checkpoint, plan.model, [TOKENS]).pooled)
    torch.testing.assert_close(served, run_reference(plan.checkpoint, model, [TOKENS]).pooled, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("field", "value", "message"), [("AttentionSpec.window", 3, "no window"), ("PoolerSpec.modes", ("sum",), "sum")]
)
def test_a_value_that_cannot_be_honoured_is_refused(plans, field, value, message):
    with pytest.raises(ValueError, match=message):
        changed(plans["xlm-roberta"].model, field, lambda _: value)
