"""Wall time, device time and memory of whole programs and models."""
