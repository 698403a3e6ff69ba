"""The tiny checkpoints that each format's own library wrote, and the design's accuracy bounds."""

from pathlib import Path

from safetensors.torch import load_file

TINY = Path(__file__).parents[1] / "fixtures" / "tiny"
EXPERTS = TINY.with_name("experts")
GGUF = TINY.with_name("gguf")
GGUF_FAMILIES = TINY.with_name("gguf_families")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXACT = {"kernels": "reference", "dtype": "float32", "device": "cpu"}
QUICK = {"verify": False, "distributed_executor_backend": "mp"}


def expected(name, folder=TINY):
    """A fixture's token ids and true log-probabilities."""
    stored = load_file(folder / name / "expected.safetensors")
    return stored["input_ids"][0].tolist(), stored["logits"][0].log_softmax(-1)


def mean_kl(truth, logprobs):
    return (truth.exp() * (truth - logprobs)).sum(-1).mean().item()


def median_kl(truth, logprobs):
    """For tiny models with experts, where rounding may flip a near tie and move a few positions far."""
    return (truth.exp() * (truth - logprobs)).sum(-1).median().item()


def layout(tensor, pipeline):
    return {"tensor_parallel_size": tensor, "pipeline_parallel_size": pipeline}
