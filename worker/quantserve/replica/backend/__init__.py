"""The Backend of `quantserve serve`: requests become the engine's token ids, and its outputs become events."""

from quantserve.replica.backend.local import LocalBackend

__all__ = ["LocalBackend"]
