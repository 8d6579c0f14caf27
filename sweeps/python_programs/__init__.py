"""Random Python programs, whose side effects must be eager's too."""
