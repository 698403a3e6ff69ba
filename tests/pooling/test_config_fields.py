"""Each field of an encoder's config gives transformers' result or a problem."""

from dataclasses import fields

import pytest
import torch
import transformers as tf

from quantserve.models.reference import run_reference
from tests.support.pooling import ENCODERS, save_encoder
from tests.support.threaded_ranks import plan_for

TOKENS = [0, 50, 17, 1, 99, 3, 8, 2]
HONOURED = {"hidden_act": "relu2", "layer_norm_eps": 0.5, "num_attention_heads": 2, "pad_token_id": 0}
REFUSED = {
    **dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size", "max_position_embeddings"), 32),
    **dict.fromkeys(("is_decoder", "add_cross_attention"), True),
    "num_hidden_layers": 1,
    "type_vocab_size": 3,
}
UNUSED_IN_A_PASS = {
    *("hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout", "initializer_range"),
    *("bos_token_id", "eos_token_id", "use_cache", "tie_word_embeddings"),
}


@pytest.mark.parametrize("kind", ENCODERS)
def test_every_field(tmp_path, kind):
    config = tf.AutoConfig.from_pretrained(save_encoder(tmp_path, kind))
    own = {field.name for field in fields(config)} - {field.name for field in fields(tf.PreTrainedConfig)}
    assert own == {*HONOURED, *REFUSED, *UNUSED_IN_A_PASS}
    for key, value in REFUSED.items():
        assert plan_for(tmp_path, hf_overrides={key: value}).problems, key
    for key, value in HONOURED.items():
        plan = plan_for(tmp_path, hf_overrides={key: value})
        truth = tf.AutoModel.from_pretrained(tmp_path, **{key: value})(torch.tensor([TOKENS])).last_hidden_state[0]
        torch.testing.assert_close(
            run_reference(plan.checkpoint, plan.model, [TOKENS]).hidden, truth, atol=1e-4, rtol=0
        )
