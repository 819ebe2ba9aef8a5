"""File systems, archives, retries, atomic outputs and tables."""
