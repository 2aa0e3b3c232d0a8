"""Which requests a worker takes, in what order, and which of them it passes to a worker that suits them better."""
