"""The smooth lens model, fitted blind, and the matched filter on its residuals."""
