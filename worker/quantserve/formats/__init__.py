"""On-disk weight formats: each is recognized from headers without torch, and decodes to QuantWeight."""

from quantserve.formats.checks import check_quantization
from quantserve.formats.detect import describe_weight
from quantserve.formats.kv_cache import kv_scale_tensors, kv_scales
from quantserve.formats.stored import StoredWeight

__all__ = ["StoredWeight", "check_quantization", "describe_weight", "kv_scale_tensors", "kv_scales"]
