"""Reading scan sequences, validating their poses against the scans' geometry, and cutting them into submaps."""
