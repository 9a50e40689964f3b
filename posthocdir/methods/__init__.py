"""Other single-pass methods, behind the same interface."""

__all__: list[str] = []

SAVED: tuple[type, ...] = ()
