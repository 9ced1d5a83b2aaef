"""poolwarden's speed beside other pools', as ratios from one interleaved run: `make bench`.

To add a row, decorate a function in rows/ with `register_comparison` or `register_measurement`.
"""
