"""Values and file readers that several commands share."""
