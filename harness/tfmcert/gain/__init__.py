"""Whether a model predicts better than any map that takes one label at a time, over a known family of tasks."""
