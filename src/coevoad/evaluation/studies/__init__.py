"""The paper's experiments. Each is a function from an `ExperimentContext` to a `Report`.

A report's table titles and column names are keys of its JSON file.
"""
