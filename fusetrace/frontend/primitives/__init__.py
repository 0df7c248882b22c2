"""The JAX primitives that fusetrace adds, and how they behave under JAX's transformations."""
