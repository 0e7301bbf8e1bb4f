"""Binary GP classification by expectation propagation (EP)."""
