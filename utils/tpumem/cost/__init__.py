"""Cycles, traffic and time."""

from tpumem.cost.estimate import cost

__all__ = ["cost"]
