"""Reads the pickle inside a PyTorch file as plain data. Nothing that it names is imported or called.

`pickle.Unpickler` is not safe here even with a strict `find_class`: a dict key of deeply nested tuples crashes the
process while it is hashed. This reader makes lists of tuples, so such a key is an error.
"""

from __future__ import annotations

import pickletools
from dataclasses import dataclass
from typing import Any

from quantserve.checkpoint.header import are_sizes
from quantserve.checkpoint.tensors import DTYPES

_STORAGES = {
    "torch.BFloat16Storage": "BF16",
    "torch.BoolStorage": "BOOL",
    "torch.ByteStorage": "U8",
    "torch.CharStorage": "I8",
    "torch.DoubleStorage": "F64",
    "torch.FloatStorage": "F32",
    "torch.HalfStorage": "F16",
    "torch.IntStorage": "I32",
    "torch.LongStorage": "I64",
    "torch.ShortStorage": "I16",
}
_DICT = "collections.OrderedDict"
_TENSOR = "torch._utils._rebuild_tensor_v2"
# Types that are newer than the storage classes are named apart from their bytes.
_NEWER_TENSOR = "torch._utils._rebuild_tensor_v3"
_BYTES = "torch.storage.UntypedStorage"
_NEWER_TYPES = {f"torch.{torch_name}": name for name, (_, torch_name) in DTYPES.items()}
_PARAMETER = "torch._utils._rebuild_parameter"
_LITERALS = ("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE", "NONE")


class NotWeights(ValueError):
    """The pickle holds more than tensors."""


@dataclass(frozen=True)
class PickledTensor:
    dtype: str
    storage: str  # the name of a file in the archive
    first: int  # in elements, like the strides
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class _Global:
    name: str


def read_pickle(data: bytes) -> Any:
    """Dicts, sequences, numbers, strings and PickledTensors. Anything else raises ValueError."""
    stack: list[Any] = []
    marked: list[list[Any]] = []  # the stacks that marks have set aside
    memo: dict[int, Any] = {}
    try:
        for opcode, argument, _ in pickletools.genops(data):
            value: Any = argument
            match name := opcode.name:
                case "PROTO" | "FRAME" | "STOP":
                    pass
                case _ if name in _LITERALS:
                    stack.append(value)
                case "NEWTRUE" | "NEWFALSE":
                    stack.append(name == "NEWTRUE")
                case "EMPTY_DICT":
                    stack.append({})
                case "EMPTY_TUPLE" | "EMPTY_LIST":
                    stack.append([])
                case "MARK":
                    marked.append(stack)
                    stack = []
                case "TUPLE":
                    items, stack = stack, marked.pop()
                    stack.append(items)
                case "TUPLE1" | "TUPLE2" | "TUPLE3":
                    stack.append(_pop(stack, int(name[-1])))
                case "APPEND" | "SETITEM":
                    items = _pop(stack, 1 if name == "APPEND" else 2)
                    _fill(stack[-1], items)
                case "APPENDS" | "SETITEMS":
                    items, stack = stack, marked.pop()
                    _fill(stack[-1], items)
                case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                    memo[len(memo) if value is None else value] = stack[-1]
                case "BINGET" | "LONG_BINGET":
                    stack.append(memo[value])
                case "GLOBAL" | "STACK_GLOBAL":
                    stack.append(_global(".".join(value.split(" ") if value else _pop(stack, 2))))
                case "BINPERSID":
                    pass  # a storage's description stands for the storage
                case "REDUCE":
                    stack.append(_call(*_pop(stack, 2)))
                case "BUILD":
                    stack.pop()  # a state_dict's version notes
                case _:
                    raise NotWeights(f"the pickle instruction {name}")
        return stack.pop()
    except (IndexError, KeyError, TypeError, AttributeError):
        raise ValueError("its pickle is malformed") from None


def _pop(stack: list[Any], count: int) -> list[Any]:
    return [stack.pop() for _ in range(count)][::-1]


def _fill(container: Any, items: list[Any]) -> None:
    if isinstance(container, dict):
        container.update(zip(items[::2], items[1::2], strict=True))
    else:
        container.extend(items)


def _global(name: str) -> _Global:
    if name not in (_DICT, _TENSOR, _NEWER_TENSOR, _PARAMETER, _BYTES, *_STORAGES, *_NEWER_TYPES):
        raise NotWeights(f"{name!r:.100}")
    return _Global(name)


def _call(function: _Global, arguments: list[Any]) -> Any:
    if function.name == _DICT and not arguments:
        return {}
    if function.name == _PARAMETER:
        return arguments[0]
    (_, kind, storage, *_), first, shape, strides, *_ = arguments
    is_sound = are_sizes([first]) and are_sizes(shape) and are_sizes(strides) and len(shape) == len(strides)
    if function.name not in (_TENSOR, _NEWER_TENSOR) or not is_sound or not isinstance(storage, str):
        raise ValueError("a tensor's description is malformed")
    dtype = _STORAGES[kind.name] if function.name == _TENSOR else _NEWER_TYPES[arguments[6].name]
    return PickledTensor(dtype, storage, first, tuple(shape), tuple(strides))
