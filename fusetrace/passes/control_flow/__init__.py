"""The pass that looks into loops and branches, and moves work across their edges."""
