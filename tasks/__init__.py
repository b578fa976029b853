"""This layer holds the steps of a conversion as plain functions, the commands that drive them, and the engine."""
