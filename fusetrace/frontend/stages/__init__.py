"""What `Jitted.lower` returns: the stages of a compilation, to read, to edit and to compile."""
