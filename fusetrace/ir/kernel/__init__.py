"""The kernel IR: what the threads of a GPU do, as a tree of loops over typed values. docs/kernel-ir.md describes it."""
