"""This package shows a run on Prefect's dashboard, as artifacts and automations."""
