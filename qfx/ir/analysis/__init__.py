"""What can be told from a graph: shapes, origins, work, and where values may flow."""
