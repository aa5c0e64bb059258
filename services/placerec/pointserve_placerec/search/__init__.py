"""Retrieving candidate submaps for a query. The index runs in the gateway, outside the model backend."""
