"""pytk.GemmPlan: a plan becomes source text, then a loaded module or an emitted package."""
