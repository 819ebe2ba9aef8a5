"""Settings and options, declared once."""
