"""Schedules the sections that have matrix products. It starts in `search`."""
