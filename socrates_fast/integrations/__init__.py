"""Adapters for other libraries. Each module imports its own library, so this file imports none."""
