"""Starts ranks that skip every all-reduce but the embedding's."""

from quantserve.collectives import Group
from quantserve.models.run.linear import Embedding
from quantserve.ranks import forker

all_reduce = Group.all_reduce
Group.all_reduce = lambda _, x: x
Embedding.__call__ = lambda self, ids: all_reduce(self.group, self.ops.embed(ids, self.table, self.first_id))

if __name__ == "__main__":
    forker.main()
