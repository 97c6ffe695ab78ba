"""From an answer to a verdict. The notebook's `check` and the grader both use this."""
