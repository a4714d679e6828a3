"""Number formats, and how a tensor is rounded to one."""
