"""Pipelines that several tests compile with."""

import fusetrace as ft

WITH_XLAS_LOOPS = ft.Pipeline.default().replace(ft.Pass("loops", lambda graph, _: graph))
"""Each trip of a loop is then launched by itself, as in the loops that are too large to be one kernel."""
