"""Which samples each rank gets, and in what order: pure functions of sizes and seeds.

A saved state only counts samples, so all of this is part of its format, the constants included.
Nothing here may depend on a setting, or on a method of NumPy's or of `random` that may change.
A Loader's epoch is ordered by `plan`, then `supply` for each source, `homes` among the ranks, and
`windows` within one. A stream's is ordered by `shares` and `shuffle_buffer`.
"""
