from tpucourse.notebook.run_on_device import mesh_at_hand, run_head

__all__ = ["mesh_at_hand", "run_head"]
