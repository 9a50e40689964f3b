"""Dirichlet models that learn from a teacher."""

SAVED: tuple[type, ...] = ()
