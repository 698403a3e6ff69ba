"""Asks transformers which config fields it reads, and makes up other values for them."""

import inspect
import types
from collections import defaultdict
from contextlib import contextmanager

import pytest
import transformers as tf
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters

ABSENT = "<absent>"


@contextmanager
def recording_attributes():
    """Yields the names that each config class is asked for, whether or not it has them."""
    asked = defaultdict(set)
    original = tf.PreTrainedConfig.__getattribute__

    def record(config, name):
        asked[type(config)].add(name)
        return original(config, name)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tf.PreTrainedConfig, "__getattribute__", record)
        yield asked


def config_fields(config, asked):
    """What was asked of the config, and the keys that its class takes from the JSON while it is built."""
    config_class = type(config)
    names = asked[config_class] | set(config_class.attribute_map)
    for parent in config_class.__mro__:
        for method in ("__post_init__", "convert_rope_params_to_dict", "get_config_dict"):
            if method in vars(parent):
                names |= _words_in(getattr(parent, method))
    names |= _words_in(tf.AutoConfig.from_pretrained)
    return {name for name in names if not name.startswith("_") and _is_data(config_class, name)}


def rope_fields(rope_type):
    names = set(RopeParameters.__annotations__) | {"type"}
    return names | _words_in(ROPE_INIT_FUNCTIONS[rope_type]) if rope_type in ROPE_INIT_FUNCTIONS else names


def processor_fields(processor):
    return set(processor.valid_kwargs.__annotations__) | set(processor.to_dict())


def other_values(value):
    """Values of the same type, where there is one to go by."""
    if value is ABSENT or value is None:
        return [False, 5]
    if isinstance(value, bool):
        return [not value, None, ABSENT]
    if isinstance(value, int):
        return [value // 2 if value > 1 else value + 1, None, ABSENT]
    if isinstance(value, float):
        return [value * 3 + 0.05, None, ABSENT]
    if isinstance(value, list):
        return [value[::-1], value[:-1], ABSENT]
    return [None, ABSENT]


def _words_in(function):
    """The constants in a function's code that could be keys."""
    words, pending = set(), [inspect.unwrap(function).__code__]
    while pending:
        constant = pending.pop()
        if isinstance(constant, types.CodeType):
            pending += constant.co_consts
        elif isinstance(constant, tuple | frozenset):
            pending += constant
        elif isinstance(constant, str) and constant.isidentifier():
            words.add(constant)
    return words


def _is_data(config_class, name):
    return not inspect.isroutine(getattr(config_class, name, None))
