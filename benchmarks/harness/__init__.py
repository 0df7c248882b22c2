"""What all the benchmarks share: processes, inputs, timers and tables."""
