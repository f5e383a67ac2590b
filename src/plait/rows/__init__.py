"""Rows in flight: columns of references, and where each row came from."""
