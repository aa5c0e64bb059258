"""Registering a query against candidate submaps, and verifying the resulting pose."""
