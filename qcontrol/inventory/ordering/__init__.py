"""Orders and back-tests for the items of a sales history."""
