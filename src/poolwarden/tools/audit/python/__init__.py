"""Static analysis of Python source. Nothing is imported or executed."""
