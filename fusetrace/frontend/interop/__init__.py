"""PyTorch's and CuPy's arrays as arguments and results. `foreign` makes the calls."""
