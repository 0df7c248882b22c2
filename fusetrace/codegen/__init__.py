"""Prints the kernel IR as CUDA C."""
