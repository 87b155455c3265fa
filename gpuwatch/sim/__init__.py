"""A simulated fleet for the demo, tests and benchmarks.

Every reading is a function of the seed, the GPU and the instant, so a fleet has no state and can be read
in any order. Times in a fleet's declaration count from its start.
"""
