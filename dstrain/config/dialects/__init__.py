"""This package reads the run files of Axolotl, LLaMA-Factory and TRL, and accelerate's settings.

A dialect is a table of a trainer's keys, its defaults, and a few rules for the keys that depend on
each other. docs/run-files.md is generated from the tables.
"""
