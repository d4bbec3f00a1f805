"""Images and boxes: reading, resizing, colour, suppression and drawing."""
