"""Chains of matrix products in one kernel, such as attention and its gradient. docs/attention.md has the rules."""
