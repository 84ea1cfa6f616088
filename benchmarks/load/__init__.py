"""A sustained mixed load, which checks that a server's answers stay right and its memory flat."""
