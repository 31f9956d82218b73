"""Score every trial under mechanism × layer × β.

`plan_builder` resolves the options into a `SweepPlan`. `grid_extension` searches over β: it has `workers` run
`scoring` on the plan's batches, and `result_builder` assemble their scores.
"""
