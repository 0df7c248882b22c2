"""`sort` and `top_k`, as sorts of unsigned integers."""
