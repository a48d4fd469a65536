"""One file format for the models that slimtorch has changed."""
