"""The only package that touches private torch API or depends on the torch version."""
