"""The YAML file of `--config`."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import yaml

from quantserve.errors import OptionError

_NULL = "tag:yaml.org,2002:null"


class _Loader(yaml.SafeLoader):
    """Also takes 1e6 for a number, as YAML 1.2 and JSON do."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"-?\d+(\.\d*)?[eE][-+]?\d+$"), list("-0123456789"))


class Entry(NamedTuple):
    line: int
    key: str
    words: list[str]  # one, or a list's items


def read_config_file(path: str) -> list[Entry]:
    try:
        text = Path(path).expanduser().read_bytes()
        return list(_entries(yaml.compose(text, _Loader), path))
    except OSError as error:
        raise OptionError(f"Cannot read --config {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a key
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise OptionError(f"{path}, line {line}: This is not valid YAML ({error.problem}).") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise OptionError(f"{path} is not YAML text. Save it as UTF-8.") from None


def _entries(root: yaml.Node | None, path: str) -> Iterator[Entry]:
    if not isinstance(root, yaml.MappingNode):
        raise OptionError(f"{path} must map flags to values, as in `max-model-len: 8192`.")
    for key, value in root.value:
        line = key.start_mark.line + 1
        if value.tag == _NULL or value.value == []:  # a key that went missing must not leave the server open
            raise OptionError(f"{path}, line {line}: {_word(key):.80} has no value. Give it one, or remove the line.")
        items = value.value if isinstance(value, yaml.SequenceNode) else [value]
        yield Entry(line, _word(key), list(map(_word, items)))


def _word(node: yaml.Node) -> str:
    """A scalar stays as it was typed: YAML would make other numbers of a key 0123 and a revision 1.10."""
    if isinstance(node, yaml.ScalarNode):
        return node.value
    return json.dumps(_Loader("").construct_document(node), default=str)
