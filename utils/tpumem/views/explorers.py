"""Forwards to `tpucourse`, for notebooks that were handed out with version 0.1.0."""

from tpucourse.notebook.explorers import chunk_explorer, mesh_explorer, padding_explorer

__all__ = ["chunk_explorer", "mesh_explorer", "padding_explorer"]
