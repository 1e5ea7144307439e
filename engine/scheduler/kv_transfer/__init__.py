"""The scheduler's part in prefill and decode on separate engines."""
