"""Estimates whether a model will be wholly on the GPU. See docs/fit.md."""
