"""From a jaxpr to what XLA runs: the passes, their limits, and what happens if they fail."""
