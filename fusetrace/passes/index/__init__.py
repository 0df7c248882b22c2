"""The `index` pass, which is in `derive`."""
