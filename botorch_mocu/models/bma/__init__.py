"""The Bayesian model average as a BoTorch model, and its conversion to and from ensembles."""
