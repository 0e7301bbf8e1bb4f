"""The weighted GP mixture for one output, evaluated with the members on a tensor dimension."""
