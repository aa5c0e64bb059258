"""The web viewer served at /: its static files, and the point sample that it draws."""
