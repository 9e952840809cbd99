"""The terms of a score, one in each module. A scorer's configuration lists those that it sums.

Only adapted models of formats 1 and 2 have `nearest_neighbor`, `normal_features` and `spatial_layout`.
"""
