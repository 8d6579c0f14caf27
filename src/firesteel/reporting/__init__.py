"""What the compiler did, as data, text and a page."""
