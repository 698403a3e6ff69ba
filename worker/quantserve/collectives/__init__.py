"""What the ranks of a replica say to each other."""

from quantserve.collectives.group import Group

__all__ = ["Group"]
