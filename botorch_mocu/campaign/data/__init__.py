"""Training data of a campaign: loading, constraints, encoding and source tasks."""
