"""Change one field of a model's description, and run the result."""

import importlib
import pkgutil
import shutil
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cache

from quantserve import models
from quantserve.checkpoint import open_checkpoint
from quantserve.formats.dense import DenseWeight
from quantserve.models.describe import tensors
from quantserve.models.reference import run_reference
from quantserve.plan.layout import lay_out
from quantserve_kernels.activations import ClampedSwiglu
from quantserve_kernels.routing import Routing
from tests.support.threaded_ranks import ThreadedRanks, plan_for
from tests.support.tiny_models import edit_tensors, random_tokens, save_tiny_model

TOKENS = random_tokens(12)


def rewrite(node, class_name, edit):
    """A copy of a description with `edit` applied to every instance of a class."""
    if type(node).__name__ == class_name:
        return edit(node)
    if isinstance(node, tuple):
        return tuple(rewrite(child, class_name, edit) for child in node)
    if type(node) in spec_classes():
        changed = {field.name: rewrite(getattr(node, field.name), class_name, edit) for field in fields(node)}
        return replace(node, **changed)
    return node


@cache
def spec_classes():
    found = set()
    for entry in pkgutil.walk_packages(models.__path__, f"{models.__name__}."):
        for name, value in vars(importlib.import_module(entry.name)).items():
            if is_dataclass(value) and (
                name.endswith("Spec") or value in (Routing, ClampedSwiglu) or value.__module__ == tensors.__name__
            ):
                found.add(value)
    return found


@dataclass(frozen=True, kw_only=True)
class OtherWeight(DenseWeight):
    def load(self, rows, columns):
        return -1.5 * super().load(rows, columns)


def other(node):
    """The same shapes, with other numbers in them."""
    if isinstance(node, DenseWeight):
        return OtherWeight(**vars(node))
    node = rewrite(node, "Vector", lambda vector: replace(vector, name=f"other.{vector.name}"))
    return rewrite(node, "Matrix", lambda matrix: replace(matrix, stored=other(matrix.stored)))


def to(value):
    return lambda _: value


def double(value):
    return 2 * value


def every_second(rows):
    return rows[::2]


def each(class_name, names, change=other):
    return {f"{class_name}.{name}": change for name in names.split()}


class Subject:
    def __init__(self, folder, kind, paths, *, mtp=True, **settings):
        save_tiny_model(folder / "model", kind, **settings)
        plan = plan_for(folder / "model", 2, speculative_config={"method": "mtp"} if mtp else None)
        plan.raise_problems()
        shutil.copytree(folder / "model", folder / "doubled")
        edit_tensors(folder / "doubled", lambda held: held.update({f"other.{n}": -1.5 * held[n] for n in held}))
        self.plan = replace(plan, opened=open_checkpoint(str(folder / "doubled")))
        self.model = plan.model
        self.unchanged = {path: getattr(self, path)(self.model) for path in paths}

    def changed(self, field, change, model=None):
        class_name, name = field.split(".")
        return rewrite(
            model or self.model, class_name, lambda spec: replace(spec, **{name: change(getattr(spec, name))})
        )

    def ranks(self, model, tensor=2, ops=None):
        """Two ranks, so that a field which sharding loses shows too."""
        options = replace(self.plan.options, tensor_parallel_size=tensor)
        return ThreadedRanks(replace(self.plan, options=options, described=model, ranks=lay_out(model, tensor, 1)), ops)

    def reference(self, model):
        return run_reference(self.plan.checkpoint, model, [TOKENS]).logprobs[0]

    def served(self, model):
        ranks = self.ranks(replace(model, vision=None, mtp=None))
        return ranks.head(ranks.hidden(TOKENS, [len(TOKENS) - 1, len(TOKENS)]))

    def drafts(self, model):
        return self.ranks(replace(model, vision=None)).drafts(TOKENS)


def assert_differs(found, unchanged):
    assert (found - unchanged).abs().max() > 0.01


def declared_fields(*, of_vision):
    chosen = [spec for spec in spec_classes() if (".vision." in spec.__module__) == of_vision]
    return {f"{spec.__name__}.{field.name}" for spec in chosen for field in fields(spec)}
