"""What `run`, `minify` and `doctor` put into another process."""
