"""Verdicts on fits: comparison, classification, intervals and recovery."""
