"""The client library, admission, and the NATS and OpenAI front doors."""
