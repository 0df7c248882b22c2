"""The `sorts` pass, which makes each `Sort` a few kernels of a bitonic network."""
