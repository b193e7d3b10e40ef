"""The granularity study: the effect of the discretization."""
