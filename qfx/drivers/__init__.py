"""What runs many passes or pipelines: recipes, budgets and parts."""
