"""Statistics of a result. docs/statistics.md gives the formulas, their calibration and their limits.

Read in this order: `schema` and `results` (the data), `design` (its clusters), `metrics` (per-trial
outcomes), `crossfit` (selecting β), `confidence_intervals` (standard errors), `cell` (all of these for one
mechanism at one layer), and `summary` and `inference` (the public tables).
"""
