"""Loops as C: what every language of that family shares, and whole kernels in plain C99."""
