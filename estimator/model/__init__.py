"""The interfaces that the rest of the package implements (Model, Graph, Step, Context), and the evaluation loop."""
