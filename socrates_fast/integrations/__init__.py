"""Glue for other libraries' training loops. Each module imports its library, so this file imports none."""
