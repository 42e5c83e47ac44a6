"""Which videos are related, as benchmarks and users state it."""
