"""Immutable records of what a block did, and the facts about each op."""
