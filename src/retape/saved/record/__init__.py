"""What Python adds to the engine's record: calls of Functions, the loss, and autograd's nodes."""
