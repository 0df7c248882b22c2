"""The pass that rewrites a graph to compute one device's shards. `frontend.sharding` runs it before the pipeline."""
