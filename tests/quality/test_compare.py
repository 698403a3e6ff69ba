"""`quantserve compare`, against transformers."""

import json
import shutil

import pytest
import torch
import transformers as tf

from quantserve.quality import compare, forward
from tests.support.adapters import peft_logprobs, save_adapter
from tests.support.fixtures import SMOL, TINY
from tests.support.tiny_models import edit_tensors, true_logprobs
from tests.support.tokenizers import save_tokenizer


def load(folder):
    return tf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def true_figures(truth, logprobs, targets):
    kl = (truth.exp() * (truth - logprobs)).sum(-1)
    return {
        "kl": kl.mean().item(),
        "kl_p99": kl.quantile(0.99, interpolation="higher").item(),
        "same_top_token": (truth.argmax(-1) == logprobs.argmax(-1)).float().mean().item(),
        "perplexity": torch.nn.functional.nll_loss(logprobs, torch.tensor(targets)).exp().item(),
    }


def assert_agrees(candidate, figures):
    assert {name: candidate[name] for name in figures} == pytest.approx(figures, rel=0.005)


@pytest.fixture(scope="module")
def noisy(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("noisy"), dirs_exist_ok=True)
    torch.manual_seed(0)
    edit_tensors(folder, lambda tensors: [each.add_(0.01 * torch.randn_like(each)) for each in tensors.values()])
    return folder


def test_the_real_model_agrees_with_transformers(run, tmp_path, prose):
    (tmp_path / "text").write_text(prose[:300])
    ids = tf.AutoTokenizer.from_pretrained(SMOL)(prose[:300]).input_ids
    model = load(SMOL)
    truth = true_logprobs(model, ids)[:-1]
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight"):
            scales = weight.abs().amax(1, keepdim=True) / 127
            weight.div_(scales).round_().mul_(scales)
    result = run("compare", SMOL, "int8", "--text", tmp_path / "text", "--json").json
    assert_agrees(result["candidates"][0], true_figures(truth, true_logprobs(model, ids)[:-1], ids[1:]))
    assert result["baseline"]["weight_bytes"] == pytest.approx(2 * model.num_parameters(), rel=0.001)


def test_windows_batches_and_parts_of_the_head_add_up(run, tiny, noisy, text, monkeypatch):
    monkeypatch.setattr(compare, "_BATCH_TOKENS", 150)
    monkeypatch.setattr(forward, "_LOGITS_AT_ONCE", 416 * 50)
    ids = tf.AutoTokenizer.from_pretrained(tiny)(text.read_text()).input_ids
    windows = [ids[start : start + 64] for start in range(0, len(ids), 64)]
    truth, logprobs = (
        torch.cat([true_logprobs(model, window)[:-1] for window in windows]) for model in map(load, (tiny, noisy))
    )
    result = run("compare", tiny, noisy, tiny, "--text", text, "--window", 64, "--json").json
    changed, same = result["candidates"]
    assert result["tokens"] == len(truth)
    assert_agrees(changed, true_figures(truth, logprobs, [token for window in windows for token in window[1:]]))
    assert changed["kl_interval"][0] < changed["kl"] < changed["kl_interval"][1]
    assert (same["name"], same["kl"], same["same_top_token"], same["partings"]) == (str(tiny), 0, 1, [])


def test_answers_part_where_greedy_decoding_does(run, tiny, noisy, tmp_path, monkeypatch):
    monkeypatch.setattr("quantserve.cli.compare.ANSWER_TOKENS", 12)
    chat = [{"role": "user", "content": "Say something."}]
    (tmp_path / "chats").write_text("\n" + json.dumps({"messages": chat}))
    tokenizer = tf.AutoTokenizer.from_pretrained(tiny)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    ours, theirs = (load(each).generate(**prompt, max_new_tokens=12, do_sample=False)[0] for each in (tiny, noisy))
    place = int((ours != theirs).nonzero()[0])
    (candidate,) = run("compare", tiny, noisy, "--prompts", tmp_path / "chats", "--json").json["candidates"]
    (parting,) = candidate["partings"]
    assert (parting["line"], candidate["same_answers"]) == (2, 0)
    assert parting["context"] == tokenizer.decode(ours[place - 12 : place], skip_special_tokens=True)


def test_an_adapter_counts_in_a_baseline_and_in_its_schemes(run, tiny, text, tmp_path):
    model = load(tiny)
    adapter = tmp_path / "adapter"
    save_adapter(adapter, model, target_modules=["q_proj", "down_proj"])
    ids = tf.AutoTokenizer.from_pretrained(tiny)(text.read_text()).input_ids
    truth = peft_logprobs(load(tiny), adapter, ids)[:-1]
    base, rounded = run("compare", adapter, tiny, "int8", "--text", text, "--json").json["candidates"]
    assert_agrees(base, true_figures(truth, true_logprobs(load(tiny), ids)[:-1], ids[1:]))
    assert rounded["kl"] < base["kl"] / 10
    assert "is an adapter" in run("quantize", adapter, tmp_path / "out", "-q", "int4").err


def test_the_report_tells_noise_from_a_difference_and_max_kl_fails(run, tiny, text):
    done = run("compare", tiny, "int4", "int8", "INT8", "--text", text, "--max-kl", 0.005)
    assert done.status == 1
    assert "int4 has a mean KL" in done.err and "int8 has" not in done.err
    assert done.out.count("no more than noise") == 1 and "The KL of 2 and that of 3" in done.out
    chart = [line.partition("|")[2] for line in done.out.splitlines() if line[10:11] == "|"]
    assert chart[0] == " 1" and chart[-1].endswith("   2 3")
    assert run("compare", tiny, "int8", "--text", text, "--max-kl", 0.005).status == 0


def test_names_and_texts_cannot_drive_the_terminal(run, tiny, noisy, tmp_path):
    link = tmp_path / "[red]\x1b[2J"
    link.symlink_to(noisy)
    (tmp_path / "text").write_text("\x1b[2J[/bold] " * 10)
    done = run("compare", tiny, link, "--text", tmp_path / "text")
    assert done.status == 0 and "\x1b" not in done.out and r"[red]\x1b[2J" in done.out


def test_another_tokenizer_is_refused(run, tiny, tmp_path):
    other = shutil.copytree(tiny, tmp_path / "other")
    save_tokenizer(other, sentencepiece=True)
    for candidate, cause in [(other, "token "), (TINY / "base", "it has 256 tokens")]:
        done = run("compare", tiny, candidate)
        assert done.status == 1 and f"has another tokenizer than {tiny}: {cause}" in done.err


@pytest.mark.parametrize("name", ["int3", "Q4_K_M", "int4,int8"])
def test_a_mistyped_scheme_is_answered_with_the_schemes(run, tiny, name):
    done = run("compare", tiny, name)
    assert done.status == 1 and f"{name} is no scheme" in done.err and "nf4" in done.err


def test_a_damaged_candidate_gets_no_figure(run, tiny, text, tmp_path):
    damaged = shutil.copytree(tiny, tmp_path / "damaged")
    edit_tensors(damaged, lambda tensors: tensors["model.norm.weight"].fill_(torch.nan))
    done = run("compare", tiny, damaged, "--text", text, "--max-kl", 1)
    assert done.status == 1 and f"{damaged} are not finite" in done.err


@pytest.mark.parametrize(("name", "message"), [("ct-w4a16", "quantized already"), ("base", "no tokenizer files")])
def test_an_unusable_baseline_is_refused(run, name, message):
    done = run("compare", TINY / name, "int4")
    assert done.status == 1 and message in done.err
