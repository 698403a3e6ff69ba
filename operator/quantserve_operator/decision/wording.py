"""`serve` and `inspect` advise in flags. A QuantModel's author needs the fields that set them."""

from __future__ import annotations

import re

FIELDS = {
    "--device cpu": "accelerator.type: CPU",
    "--device cuda": "accelerator.type: GPU",
    "--device": "accelerator.type",
    "--device-memory": "accelerator.memory",
    "--devices-per-node": "accelerator.perNode",
    "--revision": "spec.modelRevision",
    "--quantization": "spec.quantization",
    "--tensor-parallel-size": "parallelism.tensor",
    "--pipeline-parallel-size": "parallelism.pipeline",
    "--enable-expert-parallel": "parallelism.experts: true",
    "--no-enable-expert-parallel": "parallelism.experts: false",
    "--dtype": "engine.dtype",
    "--kv-cache-dtype": "engine.kvCacheDtype",
    "--max-model-len": "engine.maxModelLen",
    "--max-num-seqs": "engine.maxNumSeqs",
    "--gpu-memory-utilization": "engine.gpuMemoryUtilization",
    "--tokenizer": "engine.tokenizer",
    "--chat-template": "engine.chatTemplate",
    "--language-model-only": "engine.languageModelOnly",
    "--speculative-config": "spec.speculative",
    "--no-verify": "verification.mode: Skip",
    "--verify-warn-only": "verification.mode: Warn",
    "--verify-checks": "verification.checks",
    "--max-kl": "verification.maxKL",
    "--max-bits-per-byte": "verification.maxBitsPerByte",
    "--drain-seconds": "rollout.drainSeconds",
}
_FLAG = re.compile(r"(?<![\w-])--(device (cpu|cuda)\b|[a-z][a-z-]*)")
# "set HF_TOKEN (tokenSecretRef in a QuantModel)"
_BOTH_WAYS = re.compile(r"(?:--[a-z-]+ or )?(?:--[a-z-]+|\b[A-Z_]+) \(([\w.]+) in a QuantModel\)")


def in_fields(message: str) -> str:
    message = _BOTH_WAYS.sub(r"\1", message)
    message = _FLAG.sub(lambda flag: FIELDS.get(flag[0], flag[0]), message)
    message = re.sub(r"(?<![\w/])/claims/", "pvc://", message)
    message = re.sub(r"(?<![\w/])ORG/NAME", "hf://ORG/NAME", message)
    return f"{message} Flags go in engine.extraArgs." if _FLAG.search(message) else message
