"""From submissions to marks.

The process that knows the secret never runs what a student made. It starts three kinds of worker,
each in a sandbox of its own: `warm_worker` compiles what a variant gives, `notebook_worker` runs
one notebook and reports what its checks hand over, and `judge_worker` turns those into verdicts.
"""
