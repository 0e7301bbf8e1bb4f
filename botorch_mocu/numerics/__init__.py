"""Model-independent tensor routines: envelopes, mixtures, optimizers and sampling."""
