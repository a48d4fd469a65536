"""Conversion of a trained CNN to separable and binary layers, zone by zone."""
