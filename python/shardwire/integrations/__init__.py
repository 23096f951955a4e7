"""Adapters for inference engines and trainers. Importing one imports the package that it fits."""
