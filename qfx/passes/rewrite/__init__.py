"""Float to float: rewrites that keep the function."""
