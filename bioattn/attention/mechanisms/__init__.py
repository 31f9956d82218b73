"""Attention mechanisms: sources of the pattern f with a rule and a control, or inserted modules."""
