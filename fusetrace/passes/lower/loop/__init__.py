"""Writes a `LoopKernel` as kernel IR."""
