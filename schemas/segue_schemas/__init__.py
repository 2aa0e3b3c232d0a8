"""What workers and routers agree on: messages, subjects, stored records and the ways to reach them."""
