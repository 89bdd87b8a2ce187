"""Which prefix lives where, and what to evict. Decides; never calls the model."""
