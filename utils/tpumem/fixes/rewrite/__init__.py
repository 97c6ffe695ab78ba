"""Rewrites of a whole step that keep its results and lower its peak. `plan.py` is the way in.

`graph.py` holds a jaxpr in a form that can be edited, and `jaxprs.py` reads one into it.
`regions.py` finds the ops that an axis passes through, `loops.py` puts them in loops, and
`chunking.py` chooses which. `recompute.py` drops what is saved for the backward pass.
"""
