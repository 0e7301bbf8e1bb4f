"""The default model: GPs with sampled hyperparameters, with warping, outliers and censoring."""
