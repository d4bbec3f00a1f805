"""One reader for each format of labels. `base.Reader` holds what they share."""
