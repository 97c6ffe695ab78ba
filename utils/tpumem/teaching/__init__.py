"""Forwards to `tpucourse`, for notebooks that were handed out with version 0.1.0."""

import tpucourse

__all__ = tpucourse.__all__
__getattr__ = tpucourse.__getattr__
