"""Where rows lie: listing, catalogs, the block store and the cache."""
