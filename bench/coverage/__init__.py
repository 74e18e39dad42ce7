"""Which models and ops work, and whether the tests find planted faults."""
