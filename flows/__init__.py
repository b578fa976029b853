"""Job files, and the Prefect flow that runs them. No other layer imports Prefect."""
