"""This package holds the jobs, their flow, and the tasks for users' own flows. No other layer imports Prefect."""
