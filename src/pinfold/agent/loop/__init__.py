"""The loop asks the model, carries out its tool calls, and repeats."""
