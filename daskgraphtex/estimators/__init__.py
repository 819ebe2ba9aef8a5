"""Classifiers and regressors, one module for each."""
