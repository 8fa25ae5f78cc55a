"""The functions that each tool calls."""


def trivial(n):
    return n


def numeric(n):
    import time

    import numpy

    matrix, until = numpy.ones((20, 20)), time.process_time() + 0.01
    while time.process_time() < until:
        matrix @ matrix
    return n
