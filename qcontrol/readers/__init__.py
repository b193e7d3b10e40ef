"""Users' files to typed arrays: every input format, and all inference about its meaning."""
