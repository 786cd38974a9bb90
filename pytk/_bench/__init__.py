"""`python -m pytk bench`: the one timer, the suites and the peers."""
