"""Running a model over a tree of tokens, laid out in one row, in which each token sees its ancestors alone."""
