"""The `segment` pass, which is in `segmenter`."""
