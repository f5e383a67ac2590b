"""Files of token ids: what their headers state, where their documents end, and how those form blocks."""
