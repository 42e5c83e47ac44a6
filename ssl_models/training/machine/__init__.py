"""The machine that a job runs on, and how a model is compiled for it."""
