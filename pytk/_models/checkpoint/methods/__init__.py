"""A checkpoint's `quant_method`s. Each says which layouts a configuration allows, and most write one."""
