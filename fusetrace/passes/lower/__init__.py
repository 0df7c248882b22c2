"""The `lower` pass, which writes a section as kernel IR. It starts in `routine`."""
