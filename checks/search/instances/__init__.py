"""What the search ranges over. An instance is a plan, which is discrete, and its genes."""
