import torch
import transformers as tf
from rich.progress import Progress

from quantserve.options import make_options
from quantserve.plan import make_plan
from quantserve.quality.passages import Passage
from quantserve.quality.sensitivity import measure_sensitivity
from quantserve.quality.source import describe_source
from tests.support.fixtures import mean_kl
from tests.support.tiny_models import random_tokens, true_logprobs


def test_the_estimate_is_the_kl_that_rounding_one_matrix_costs_in_transformers(tiny):
    tokens = random_tokens(260)
    source = describe_source(make_plan(make_options(tiny, device="cpu")), with_embeddings=True)
    sensitivity = measure_sensitivity(source, [Passage(ids=tokens)] * 4, Progress(disable=True))
    model = tf.AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32).requires_grad_(False)
    truth = true_logprobs(model, tokens)
    for module in source.matrices:
        groups = model.get_submodule(module).weight.view(-1, 32)
        original = groups.clone()
        steps = groups.abs().amax(1, keepdim=True) / 32
        groups.div_(steps).round_().mul_(steps)
        assert 0.7 < sensitivity[module][32] / 32**2 / mean_kl(truth, true_logprobs(model, tokens)) < 1.4, module
        groups.copy_(original)
