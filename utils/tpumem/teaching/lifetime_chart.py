from tpucourse.notebook.displays import lifetime_chart

__all__ = ["lifetime_chart"]
