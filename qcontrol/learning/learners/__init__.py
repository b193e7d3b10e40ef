"""Agents and the learners that update a Q table: TD, rollout and sweep."""
