"""Prove a model's output through the serving path, before it gets traffic."""

from quantserve.replica.verification.report import Report
from quantserve.replica.verification.run import Verification

__all__ = ["Report", "Verification"]
