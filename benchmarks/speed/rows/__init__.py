"""Every module in a subpackage is imported. The subpackage names the group of its rows."""
