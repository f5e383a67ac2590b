"""Stored rows as the steps see them: listing files, their catalogs, and tables in memory."""
