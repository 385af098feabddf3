"""Tuning records, and the choice of each matmul's config from them or from the heuristic."""
