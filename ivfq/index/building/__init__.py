"""From a source to an index: planning, training, one pass over the rows, and tuning."""
