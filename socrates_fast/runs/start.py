from socrates_fast.workflows.starting_weights import configure_new, starting_weights  # noqa: F401  # MOVED
