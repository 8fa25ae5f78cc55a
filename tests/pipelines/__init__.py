"""Seeded pipelines on the real node scripts, whose values and files are compared with a reference.

The product may refuse a pipeline, or fail a job, for a true reason. It may never give another value.

To add a feature: give it a field in `pipeline`, draw it in `generator`, and spell it in `commands` or `product`. If it
changes what a job should get, teach `reference`; if it adds a true reason to fail, teach `comparison`.
"""
