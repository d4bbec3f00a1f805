"""The detection losses, for one image. A delta is a negative gradient."""
