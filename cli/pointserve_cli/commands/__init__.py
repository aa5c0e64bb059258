"""One module per command. `tasks` generates the five commands that run a task on files."""
