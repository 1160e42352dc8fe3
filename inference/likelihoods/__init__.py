"""The likelihood of a survey, with a file for each kind."""
