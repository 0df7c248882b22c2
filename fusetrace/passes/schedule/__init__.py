"""The `schedule` pass. `search` costs the `candidates`, and takes the fastest that is legal."""
