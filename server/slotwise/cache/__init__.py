"""Which prefix lives where, and what to evict. It never calls the model."""
