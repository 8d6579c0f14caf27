"""What depends on the version of torch: the patch table, and private names."""
