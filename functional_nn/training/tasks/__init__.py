"""The kinds of problem that a run can learn."""
