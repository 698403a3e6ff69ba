"""vLLM's flags that are no settings of ours. A flag that is in neither place is an error."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Takes = Literal["nothing", "value", "values", "json"]


@dataclass(frozen=True, kw_only=True)
class VllmFlag:
    takes: Takes
    why_ignored: str = ""
    remedy: str = ""  # a flag that has one is refused, except with a harmless value
    harmless: tuple[str, ...] = ()  # values, or the keys of its JSON


SPELLINGS = {
    "-tp": "tensor_parallel_size",
    "--tensor-parallel": "tensor_parallel_size",
    "-pp": "pipeline_parallel_size",
    "--pipeline-parallel": "pipeline_parallel_size",
    "-dp": "data_parallel_size",
    "--data-parallel": "data_parallel_size",
    "-ep": "enable_expert_parallel",
    "-dcp": "decode_context_parallel_size",
    "-pcp": "prefill_context_parallel_size",
    "-q": "quantization",
    "-sc": "speculative_config",
    "-cc": "compilation_config",
    "-ac": "attention_config",
    "-O": "optimization_level",
}

# These become settings of ours, in `carry`.
TRANSLATED: dict[str, Takes] = {
    "data_parallel_size": "value",
    "limit_mm_per_prompt": "json",
    "rope_scaling": "json",
    "rope_theta": "value",
    "task": "value",
}

# JSON flags: the keys that have no effect, why, and the remedy for any other key.
_IGNORED_KEYS = {
    "media_io_kwargs": (("video", "audio"), "video and audio are a 400", "Convert images in the client"),
    "structured_outputs_config": (
        ("backend", "disable_fallback"),
        "llguidance enforces every schema",
        "Leave it out, and say what is wanted in each request",
    ),
}

_BUILT_IN = "that parser is built in"
_NO_PLUGINS = "No code of your own is run. Choose a parser that is built in"

# Why each has no effect. The end of a name says what follows it: = a value, [] several, {} JSON.
_IGNORED = {
    "no code from a checkpoint is ever run": "trust_remote_code code_revision=",
    "a model's reasoning is always parsed": "enable_reasoning",
    "nothing is compiled by torch": "compilation_config{} optimization_level=",
    "graphs are captured for the batch sizes that can occur": """
        max_cudagraph_capture_size= cudagraph_capture_sizes[] cuda_graph_sizes[] max_seq_len_to_capture=""",
    "kernels are chosen for the device and the format": """
        attention_backend= attention_config{} moe_backend= linear_backend= mamba_backend= gdn_prefill_backend=
        kernel_config{} mm_encoder_attn_backend= enable_flashinfer_autotune disable_cascade_attn performance_mode=
        mamba_ssu_algorithm=""",
    "collectives are chosen for the layout": """
        disable_custom_all_reduce all2all_backend= enable_dbo enable_eplb eplb_config{} expert_placement_strategy=
        mm_encoder_tp_mode= decode_context_parallel_size= prefill_context_parallel_size=""",
    "an adapter is read from its files when it is needed": "max_cpu_loras=",
    "adapters are sharded and typed as their base is": "fully_sharded_loras lora_dtype=",
    "steps overlap wherever they can": "async_scheduling num_scheduler_steps=",
    "prefill is always chunked, and shared among prompts": """
        enable_chunked_prefill disable_chunked_mm_input max_num_partial_prefills= max_long_partial_prefills=
        long_prefill_token_threshold=""",
    "each kind of cache has one layout": """
        block_size= disable_hybrid_kv_cache_manager prefix_caching_hash_algo= mamba_block_size= mamba_cache_mode=
        mamba_cache_dtype= use_v2_block_manager""",
    "recurrent state is always float32": """
        mamba_ssm_cache_dtype= enable_mamba_cache_stochastic_rounding mamba_cache_philox_rounds=""",
    "preempted requests are recomputed": "swap_space= preemption_mode= kv_offloading_size= kv_offloading_backend=",
    "weights stay on the device, and must fit it": "cpu_offload_gb=",
    "each rank reads its own share of the weights": """
        safetensors_load_strategy= model_loader_extra_config{} max_parallel_loading_workers= use_tqdm_on_load
        ignore_patterns[]""",
    "images have limits of their own, such as --max-total-pixel-bytes": """
        mm_processor_cache_gb= mm_processor_cache_type= disable_mm_preprocessor_cache skip_mm_profiling""",
    "no local file is read, so a file: URL is a 400": "allowed_local_media_path=",
    "a video is a 400": "video_pruning_rate=",
    "llguidance enforces every schema": "guided_decoding_backend=",
    "a request's own seed repeats its answer": "seed=",
    "one process serves, and sends each token as it comes": """
        api_server_count= stream_interval= disable_frontend_multiprocessing""",
    "prompts are never logged": "disable_log_requests enable_log_requests enable_log_outputs max_log_len=",
    "the log has one level, and statistics go to /metrics": """
        disable_log_stats uvicorn_log_level= disable_uvicorn_access_log""",
    "usage always counts cached tokens": "enable_prompt_tokens_details",
    "a request for more than 20 is a 400": "max_logprobs=",
}

# The values that have no effect, why, and the remedy for any other value.
_IGNORED_WITH = {
    "load_format": (
        "auto safetensors fastsafetensors runai_streamer instanttensor pt bitsandbytes mistral",
        "the format is found from the checkpoint",
        "Serve a checkpoint as transformers saves it",
    ),
    "config_format": ("auto hf mistral", "config.json is read", "Serve a checkpoint that has a config.json"),
    "tokenizer_mode": (
        "auto hf slow mistral",
        "the checkpoint's tokenizer and chat template are used",
        "Give the model's chat format with --chat-template",
    ),
    "chat_template_content_format": (
        "auto string openai",
        "a template gets content in the form that it takes",
        "Leave it out",
    ),
    "reasoning_parser_plugin": ("nano_v3_reasoning_parser.py super_v3_reasoning_parser.py", _BUILT_IN, _NO_PLUGINS),
    "tool_parser_plugin": ("nemotron_toolcall_parser_no_streaming.py", _BUILT_IN, _NO_PLUGINS),
    "tool_call_parser_plugin": ("nemotron_toolcall_parser_no_streaming.py", _BUILT_IN, _NO_PLUGINS),
    "model_impl": ("auto vllm", "each family has one implementation", "Leave it out"),
    "logprobs_mode": ("raw_logprobs", "log-probabilities are the model's own", "Leave it out"),
    "response_role": ("assistant", "that is the role of every answer", "Leave it out"),
}

# The remedy for each that would change answers, or that needs what we lack.
_REFUSED = {
    "Only models that answer in text are served": "omni",
    _NO_PLUGINS: "reasoning_config",
    "No code of your own is run. Send logit_bias or a grammar with each request": """
        logits_processors logits_processor_pattern""",
    "No code of your own is run. Put a proxy in front of the server": "middleware root_path uds",
    "Have the client run its tools": "tool_server",
    "Say it in the model's sentence-transformers files": "pooler_config override_pooler_config",
    "To span machines, use --ray-address or a QuantModel": """
        nnodes node_rank master_addr master_port headless data_parallel_address data_parallel_rpc_port
        data_parallel_size_local data_parallel_start_rank data_parallel_rank data_parallel_backend
        data_parallel_hybrid_lb data_parallel_external_lb""",
    "Replicas exchange no cache. Let each do both prefill and decode": "kv_transfer_config kv_events_config",
    "Set the sizes in a copy of preprocessor_config.json or processor_config.json": "mm_processor_kwargs",
    "Send text or token ids": "enable_prompt_embeds enable_mm_embeds skip_tokenizer_init",
    "Say it with --hf-overrides": "hf_config_path disable_sliding_window",
    "Say it with --speculative-config": "speculative_model num_speculative_tokens",
    "Leave it out. To keep the cache exact, use --kv-cache-dtype auto": "calculate_kv_scales",
    "Say it with --kv-cache-memory-bytes": "num_gpu_blocks_override",
    "To free the devices, stop the server or scale it to zero": "enable_sleep_mode",
    "Set HF_HUB_CACHE instead": "download_dir",
    "Set HF_TOKEN instead": "hf_token",
    "Check clients' certificates in a proxy": "ssl_ca_certs ssl_cert_reqs",
    "It belongs to a plugin for other hardware": "additional_config",
}

# In --speculative-config. Drafts change no answer, so a model can do without those that we cannot make.
IGNORED_DRAFT_METHODS = ("eagle", "eagle3", "medusa", "mlp_speculator", "dflash", "dspark", "suffix")
# The names of such heads, which vLLM recognizes without a "method". Gemma 4's assistants read their target's cache.
IGNORED_DRAFT_NAMES = {"eagle": r"eagle(3|-|$)", "Gemma assistant": r"gemma-4.*-assistant"}
IGNORED_DRAFT_KEYS = (
    "attention_backend",
    "disable_by_batch_size",
    "disable_padded_drafter_batch",
    "draft_sample_method",
    "enforce_eager",
    "max_model_len",
    "moe_backend",
)

# Templates in vLLM's source tree that add the tools to a family's own. We do that for any template that lacks them.
EXAMPLE_TEMPLATES = tuple(
    f"examples/tool_chat_template_{family}.jinja" for family in ("deepseekr1", "deepseekv3", "deepseekv31", "gemma4")
)


def _gather() -> dict[str, VllmFlag]:
    endings: dict[str, Takes] = {"": "nothing", "=": "value", "[]": "values", "{}": "json"}
    flags = {}
    for why, entries in _IGNORED.items():
        for entry in entries.split():
            name = entry.rstrip("=[]{}")
            flags[name] = VllmFlag(takes=endings[entry.removeprefix(name)], why_ignored=why)
    for name, (values, why, remedy) in _IGNORED_WITH.items():
        flags[name] = VllmFlag(takes="value", why_ignored=why, remedy=remedy, harmless=tuple(values.split()))
    for name, (keys, why, remedy) in _IGNORED_KEYS.items():
        flags[name] = VllmFlag(takes="json", why_ignored=why, remedy=remedy, harmless=keys)
    for remedy, names in _REFUSED.items():
        flags |= dict.fromkeys(names.split(), VllmFlag(takes="nothing", remedy=remedy))
    return flags


VLLM_FLAGS = _gather()
