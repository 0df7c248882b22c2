"""The `loops` pass, which puts all the trips of a loop in one kernel."""
