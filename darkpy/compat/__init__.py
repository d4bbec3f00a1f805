"""Stand-ins for Darknet's Python module and OpenCV 4's importer. See docs/migrating.md."""
