from socrates_fast.workflows.compare.tables import Table  # noqa: F401  # MOVED
