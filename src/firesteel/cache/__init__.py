"""What is kept on disk between starts: keys, entries, the store and its archives."""
