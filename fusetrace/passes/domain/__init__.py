"""The `domain` pass, which is in `find`."""
