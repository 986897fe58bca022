"""The tasks of `fit`: a user's own model, on data that is given from Python."""
