"""Which of a checkpoint's tensors a plan gives to its ranks."""

import math
from collections import defaultdict

from quantserve.models.describe.tensors import Matrices, Matrix, views


def placed_tensors(ranks):
    """The stored tensors of which every element is on some rank."""
    boxes, whole, names = defaultdict(set), {}, {}
    for view in views(tuple(rank.spec for rank in ranks)):
        if isinstance(view, Matrices):
            key, first = id(view.whole), view.whole[0]
            box = view.held, view.rows, view.input_shares[view.rank]
            whole[key] = len(view.whole) * len(first.rows) * len(first.columns)
            names[key] = names.get(key) or {name for matrix in view.whole for name in _tensors_of(matrix)}
        elif isinstance(view, Matrix):
            key, box = view.stored.module, (view.rows, view.columns)
            whole[key], names[key] = math.prod(view.stored.shape), view.stored.tensors
        else:
            key, box = view.name, (view.rows,)
            whole[key], names[key] = view.shape[0], {view.name}
        boxes[key].add(box)
    covered = {key: sum(math.prod(map(len, box)) for box in found) for key, found in boxes.items()}
    return {name for key in whole if covered[key] == whole[key] for name in names[key]}


def _tensors_of(matrix):
    return matrix.stored.tensors | {matrix.bias.name} if matrix.bias else matrix.stored.tensors
