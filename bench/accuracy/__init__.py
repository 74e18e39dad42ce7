"""What each format and recovery pass does to accuracy."""
