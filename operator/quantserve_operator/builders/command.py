"""The `quantserve inspect` and `quantserve serve` command lines of a revision."""

from __future__ import annotations

import json
import posixpath
from collections.abc import Mapping

from quantserve.settings import flag_name
from quantserve.vllm_flags.spelling import read_flag
from quantserve_operator.model import Key
from quantserve_operator.spec import SpecError, Template
from quantserve_operator.status import Revision

Flags = dict[str, object]  # None and False leave a flag out; True gives it no value

_METHODS = {"Draft": "draft_model", "MTP": "mtp", "NGram": "ngram"}
_EXPERT_FLAGS = {"enable-expert-parallel", "no-enable-expert-parallel"}


def claim_path(claim: str) -> str:
    return f"/claims/{claim}"


def claims(template: Template) -> list[str]:
    """The PersistentVolumeClaims that the spec's own fields name."""
    sources = [template.model, template.engine.tokenizer, template.speculative and template.speculative.model]
    names = {source.split("/")[2] for source in sources if source and source.startswith("pvc://")}
    return sorted(names | {template.cache.claim_name} if template.cache else names)


def inspect_command(template: Template) -> list[str]:
    layout = template.parallelism
    flags = _engine_flags(template, layout.tensor or 1, layout.pipeline or 1, commits={}) | _verdict_flags(template)
    flags |= {"json": True, "device-memory": template.accelerator.memory, "download": template.cache is not None}
    flags["devices-per-node"] = template.accelerator.memory and template.accelerator.per_node
    return _command("inspect", template, flags)


def serve_command(key: Key, revision: Revision, *, ipv6: bool = False) -> list[str]:
    template = revision.spec
    flags = _engine_flags(template, revision.tensor, revision.pipeline, revision.commits) | _serving_flags(template)
    if ipv6:
        flags["host"] = "::"
    return [*_command("serve", template, flags), f"--served-model-name={key.name}", f"--served-model-name={key}"]


def check_extra_args(template: Template) -> None:
    flags = _engine_flags(template, 1, 1, commits={}) | _serving_flags(template)
    taken = {name for name, value in flags.items() if value}
    if template.parallelism.experts is not None:
        taken |= _EXPERT_FLAGS
    for argument in template.engine.extra_args:
        flag = read_flag(argument)
        if flag and flag.name.replace("_", "-") in taken:
            message = f"engine.extraArgs holds {flag_name(flag.name)}, which another field sets. Keep only one."
            raise SpecError("InvalidSpec", message)


def locate(source: str) -> str:
    scheme, _, rest = source.partition("://")
    if scheme == "pvc":
        return posixpath.normpath(claim_path(rest))
    return rest if scheme in ("hf", "file") else source


def _engine_flags(template: Template, tensor: int, pipeline: int, commits: Mapping[str, str]) -> Flags:
    engine = template.engine
    return {
        "revision": commits.get("model", template.model_revision),
        "tokenizer": engine.tokenizer and locate(engine.tokenizer),
        "tokenizer-revision": engine.tokenizer and commits.get("tokenizer"),
        "quantization": template.quantization,
        "device": "cuda" if template.accelerator.type == "GPU" else "cpu",
        "tensor-parallel-size": tensor,
        "pipeline-parallel-size": pipeline,
        "enable-expert-parallel": template.parallelism.experts is True,
        "no-enable-expert-parallel": template.parallelism.experts is False,
        "dtype": engine.dtype,
        "kv-cache-dtype": engine.kv_cache_dtype,
        "max-model-len": engine.max_model_len,
        "max-num-seqs": engine.max_num_seqs,
        "gpu-memory-utilization": engine.gpu_memory_utilization,
        "chat-template": engine.chat_template,
        "language-model-only": engine.language_model_only,
        "speculative-config": _speculative_config(template, commits.get("draft")),
    }


def _speculative_config(template: Template, commit: str | None) -> str | None:
    if (speculative := template.speculative) is None:
        return None
    config = {
        "method": _METHODS[speculative.method],
        "model": speculative.model and locate(speculative.model),
        "revision": commit,
        "num_speculative_tokens": speculative.tokens,
    }
    return json.dumps({key: value for key, value in config.items() if value is not None})


def _serving_flags(template: Template) -> Flags:
    verification = template.verification
    return {
        "host": "0.0.0.0",
        "drain-seconds": template.drain_seconds,
        **_verdict_flags(template),
        "max-kl": verification.max_kl,
        "max-bits-per-byte": verification.max_bits_per_byte,
    }


def _verdict_flags(template: Template) -> Flags:
    """Those of verification that bear on what `inspect` refuses."""
    verification = template.verification
    checks = [check.to_json() for check in verification.checks]
    return {
        "no-verify": verification.mode == "Skip",
        "verify-warn-only": verification.mode == "Warn",
        "verify-checks": json.dumps(checks, sort_keys=True) if checks else None,
    }


def _command(verb: str, template: Template, flags: Flags) -> list[str]:
    given = {name: value for name, value in flags.items() if value is not None and value is not False}
    words = [f"--{name}" if value is True else f"--{name}={value}" for name, value in given.items()]
    words = ["quantserve", verb, locate(template.model), *template.engine.extra_args, *words]
    return [word.replace("$", "$$") for word in words]  # or the kubelet would expand $(NAME)
