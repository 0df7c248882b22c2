"""The passes over the kernel IR: `prefetch`, `shared_memory` and `barriers`."""
