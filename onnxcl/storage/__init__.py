"""Files: atomic writes, the cache, and the container that holds blocks of bytes."""
