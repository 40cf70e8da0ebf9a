"""Which samples each rank gets, and in what order: pure functions of sizes and seeds.

A saved state only counts samples, so all of this is part of its format, the constants included.
Nothing here may depend on a setting, or on a method of NumPy's or of `random` that may change.
`plan` and `windows` order a Loader's epoch, and `shares` and `shuffle_buffer` a stream's.
"""
