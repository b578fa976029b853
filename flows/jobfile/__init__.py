"""This package reads and checks jobs. It imports Prefect only to check a cron line."""
