"""Warm starts for canned models, which match weights by vocabulary entry and class rather than by position."""
