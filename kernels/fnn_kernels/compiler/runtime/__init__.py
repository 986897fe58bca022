"""Machine code: generating it, caching it and running it on XLA's threads."""
