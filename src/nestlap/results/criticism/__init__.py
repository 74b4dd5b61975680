"""Scores, residuals and checks of a fit."""
