"""Graphs that replay the Triton kernels: on the GPU, or else on the pretend one and the interpreter."""

from contextlib import nullcontext

import torch

from quantserve import Engine
from tests.support.logprobs import check_against_reference
from tests.support.pretend_cuda import pretend_cuda
from tests.support.tiny_models import save_quantized_model


def test_graphs_of_prompts_and_of_decoding_follow_their_inputs(tmp_path):
    save_quantized_model(tmp_path, "llama", vocab_size=32, num_hidden_layers=1, hidden_size=128, intermediate_size=128)
    prompts = [[1, 2], [3, 4, 5, 6, 7]]
    options = {"max_num_seqs": 2, "max_num_batched_tokens": 4, "max_model_len": 16, "dtype": "float16"}
    settings = {"max_tokens": 3, "ignore_eos": True, "seed": 0, "top_p": 0.9, "frequency_penalty": 2.0}
    device = nullcontext() if torch.cuda.is_available() else pretend_cuda(computes=True)
    with device, Engine(tmp_path, device="cuda", verify=False, **options) as engine:
        outputs = engine.generate(prompts, logprobs=0, **settings)
        sampled_in_graphs = engine.generate(prompts, **settings)
    check_against_reference(tmp_path, prompts, outputs, tolerance=0.03)
    assert [output.token_ids for output in sampled_in_graphs] == [output.token_ids for output in outputs]
