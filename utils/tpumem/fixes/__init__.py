"""Memory-lean replacements for common steps of a JAX training loop. They need only JAX."""

from tpumem.fixes.losses import tiled_cross_entropy, vocab_parallel_cross_entropy
from tpumem.fixes.unstack import unstack

__all__ = ["tiled_cross_entropy", "unstack", "vocab_parallel_cross_entropy"]
