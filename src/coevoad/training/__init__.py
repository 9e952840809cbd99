"""Training on a source data set, and the rule search's fitness. No function here has access to a target data set."""
