"""Runs packed jobs on one node of an allocation, under any Python from 3.6 on.

python3 -m runner STAGE_FOLDER RUN_FOLDER SETTINGS_JSON
"""
