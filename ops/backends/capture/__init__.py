"""Recording a step once, so that it can run again without the model's Python."""
