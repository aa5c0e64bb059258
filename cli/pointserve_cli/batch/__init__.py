"""Runs a task on files, directories and bags. Imported lazily, since it loads numpy and the task registry."""
