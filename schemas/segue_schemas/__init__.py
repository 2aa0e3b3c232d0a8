"""What workers and routers agree on: messages, subjects and stored records."""
