"""Build and inspection tools. They run from a checkout and are not part of the wheel."""
