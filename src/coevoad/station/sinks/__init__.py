"""Delivers a project's results and review decisions to other systems."""
