from darkpy.graph.reference import forward, sigmoid  # noqa: F401
