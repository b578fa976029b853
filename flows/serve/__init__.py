"""This package is `nirflow serve`: a Prefect server, and a scheduler that starts the jobs' runs."""
