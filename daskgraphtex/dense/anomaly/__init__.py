"""Anomaly detection from good images: features, models of their distribution, the threshold, and metrics."""
