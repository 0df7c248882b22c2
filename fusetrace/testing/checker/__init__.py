"""`check`: holds a function's results to the accuracy promise, element by element."""
