"""Packing: many jobs in one allocation.

A packed job's submission is a *queue*, a list in the stage folder. An *allocation* is an ordinary job that runs
``remote/runner``, which takes jobs from the queues. The scheduler sees only the allocations.
"""
