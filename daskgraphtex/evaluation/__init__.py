"""Cross-validation, metrics, calibration and the audit."""
