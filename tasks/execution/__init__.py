"""This package runs work on threads or a cluster within a memory limit. It knows no conversion."""
