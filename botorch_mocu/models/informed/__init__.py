"""GPs whose mean function and hyperpriors come from domain knowledge."""
