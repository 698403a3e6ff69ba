"""The experts' load, from the steps to Prometheus."""

import numpy as np
import pytest
import torch
from prometheus_client import CollectorRegistry

from quantserve.engine.messages import Request
from quantserve.options import make_options
from quantserve.replica.backend import expert_metrics
from quantserve.replica.backend.expert_metrics import ExpertMetrics
from quantserve.replica.offline import run_requests
from quantserve.replica.replica import Replica
from quantserve.sampling import Sampling
from tests.support.fixtures import TINY, layout
from tests.support.scripted import eventually
from tests.support.threaded_ranks import plan_for
from tests.support.tiny_models import random_tokens, save_tiny_model

SMALL = {"max_model_len": 256, "max_num_seqs": 4, "device": "cpu", "distributed_executor_backend": "mp"}
SIZES = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    return folder, save_tiny_model(folder, "qwen3_moe", **SIZES)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"verify": False, "speculative_config": {"method": "ngram"}},  # which times trial steps
        layout(2, 2) | {"enable_expert_parallel": True},
    ],
    ids=["recorded steps", "trial steps", "four ranks"],
)
def test_the_counts_are_transformers_choices_for_the_traffic_alone(model, options):
    folder, truth = model
    prompt = random_tokens(20)
    answer_length = 1 if "speculative_config" in options else 6  # rejected drafts would count too
    with Replica(make_options(folder, dtype="float32", **SMALL | options)) as replica:
        request = Request(prompt=prompt, sampling=Sampling(answer_length, temperature=0))
        (output,) = run_requests(replica.engine, [request])
        routers = truth(torch.tensor([prompt + output.token_ids[:-1]]), output_router_logits=True).router_logits
        expected = [logits.topk(2).indices.flatten().bincount(minlength=4).tolist() for logits in routers]
        eventually(lambda: [counts.tolist() for counts in replica.expert_counts().values()] == expected)


def scraper(plan, counts):
    registry = CollectorRegistry()
    registry.register(ExpertMetrics(plan, lambda: {layer: np.array(own) for layer, own in counts.items()}, "m"))

    def scrape():
        samples = (sample for family in registry.collect() for sample in family.samples)
        return {
            each.name.removeprefix("quantserve_expert_")
            + each.labels.get("layer", each.labels.get("rank", "")): each.value
            for each in samples
        }

    return scrape


@pytest.mark.parametrize(
    ("tensor", "pipeline", "by_expert", "tokens", "imbalance"),
    [
        (1, 1, None, [24], 1),
        (2, 1, True, [12, 12], 1.5),  # even in total, but each layer waits for one rank
        (2, 1, False, [16, 8], 4 / 3),  # slices of 64 and 32
        (2, 2, True, [9, 3, 3, 9], 1.5),
    ],
)
def test_load_over_experts_and_over_ranks(model, tensor, pipeline, by_expert, tokens, imbalance):
    plan = plan_for(model[0], tensor, pipeline, enable_expert_parallel=by_expert)
    assert scraper(plan, {0: [6, 3, 3, 0], 1: [2, 1, 4, 5]})() == pytest.approx(
        {"imbalance0": 2, "imbalance1": 5 / 3, "rank_imbalance": imbalance, "idle_ratio": 1 / 8}
        | {f"tokens_total{rank}": count for rank, count in enumerate(tokens)}
    )


def test_the_gauges_follow_recent_tokens(model, monkeypatch):
    monkeypatch.setattr(expert_metrics, "_REFRESH_SECONDS", 0)
    counts = {0: np.zeros(4, int)}
    scrape = scraper(plan_for(model[0]), counts)
    assert scrape() == {"tokens_total0": 0}
    found = []
    for added in ([10**6] * 4, [1, 1, 0, 0], [10**4, 10**4, 0, 0], [0] * 4):
        counts[0] += added
        found.append(scrape()["imbalance0"])
    assert found == pytest.approx([1, 1, 2, 2], abs=1e-3)


def test_a_dense_model_has_no_series():
    assert scraper(plan_for(TINY / "base"), {})() == {}
