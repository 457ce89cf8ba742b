"""Say which columns are the labels, the outputs and the ids: by the flags, and then by their names."""
