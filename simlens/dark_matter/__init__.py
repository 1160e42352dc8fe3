"""Which haloes exist: mass functions, concentrations and draws."""
