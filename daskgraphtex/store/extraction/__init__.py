"""Extraction into a store: plan, execute and finalize."""
