"""Several processes as one proxy: a parent that accepts and keeps what is shared, and workers."""
