"""The version of fusetrace, where every layer and the package's metadata can read it."""

__version__ = "0.2.0"
