"""Device time of single fusions, beside the speed of memory."""
