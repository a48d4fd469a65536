"""Dynamic filter pruning: from scores to zeroed filters to a smaller model."""
