def verify() -> None:
    """Check every kernel against the float64 oracle."""
    raise NotImplementedError
