"""The run folder and its stored formats, and what only a run can do: predict, export and suspects."""
