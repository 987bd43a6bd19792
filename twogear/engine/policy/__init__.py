"""The gate: rules, risk, origins and roles."""
