"""The first stage: each sample, with all that can be said of it from its own GPU's past."""
