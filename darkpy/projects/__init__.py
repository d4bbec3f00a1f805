"""From a folder of labelled images to a project that is ready to train."""
