"""Writes a chain as kernel IR. A producer team fills rings of tiles, and a consumer team does all the rest."""
