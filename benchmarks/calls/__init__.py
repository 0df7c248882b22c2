"""What a call costs the host: warm calls, first calls and memory."""
